"""From orders to the engine's requests, and from their events to one stream of pieces."""

import asyncio
import random
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from moeray.cluster.api.backend import Backend
from moeray.cluster.api.choice import FAILURES, Choice, Piece, Tally
from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.order import Order
from moeray.cluster.api.preparation import Prepared, prepare
from moeray.cluster.channels.stream import Stream
from moeray.cluster.offload import offload


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many replies it has."""

    prompt: int
    cached: int  # of the prompt
    computed: int  # of the prompt, so far, cached tokens included
    completion: int
    thought: int  # of the completion


class Generation:
    """The replies to one HTTP request. Always `close` it."""

    def __init__(self, id: str, ended: Callable[[Tally], None]) -> None:
        self.id = id
        self.choices: list[Choice] = []
        self._prompts: list[Tally] = []
        self._streams: list[Stream] = []
        self._arrived = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._ended = ended

    @property
    def done(self) -> bool:
        return all(choice.tally.finish for choice in self.choices)

    @property
    def usage(self) -> Usage:
        return Usage(
            sum(tally.prompt_tokens for tally in self._prompts),
            sum(tally.cached_tokens for tally in self._prompts),
            sum(tally.computed_tokens for tally in self._prompts),
            sum(choice.tally.completion_tokens for choice in self.choices),
            sum(choice.reader.thought_tokens for choice in self.choices),
        )

    def add(self, choice: Choice, stream: Stream, repeats_prompt: bool) -> None:
        self.choices.append(choice)
        self._streams.append(stream)
        if not repeats_prompt:
            self._prompts.append(choice.tally)
        stream.ring(self._arrived)

    async def take(self, until: float | None = None) -> list[Piece]:
        """Return by the loop's time `until`, if with nothing. A failure follows earlier pieces."""
        if until is not None and self._alarm is None:  # a new timer for each token would be dear
            self._alarm = asyncio.get_running_loop().call_at(until, self._wake)
        await self._arrived.wait()
        self._arrived.clear()
        pieces: list[Piece] = []
        for choice, stream in zip(self.choices, self._streams, strict=True):
            while stream.events and not choice.tally.finish:
                if pieces and stream.events[0].finish in FAILURES:
                    self._arrived.set()
                    return pieces
                if piece := choice.read(stream.events.popleft()):
                    pieces.append(piece)
            if choice.tally.finish:
                stream.close()  # a stop string ends a reply before the engine does
        return pieces

    async def take_all(self) -> list[Piece]:
        pieces = []
        while not self.done:
            pieces += await self.take()
        return pieces

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        for choice, stream in zip(self.choices, self._streams, strict=True):
            stream.close()
            choice.tally.finish = choice.tally.finish or "cancelled"
            self._ended(choice.tally)

    def _wake(self) -> None:
        self._alarm = None
        self._arrived.set()


class Generator:
    def __init__(
        self, model: ServedModel, backend: Backend, seed: int | None, ended: Callable[[Tally], None]
    ) -> None:
        self.model = model
        self._backend = backend
        self._seeds = random.Random(seed)  # for requests that bring none
        self._ended = ended

    def prepare(self, orders: Sequence[Order]) -> list[Prepared]:
        """Off the event loop."""
        return [prepare(self.model, order, self._seeds.getrandbits(63)) for order in orders]

    async def start(
        self, prompts: Sequence[Prepared], id: str | None = None, session: str = ""
    ) -> Generation:
        """Its choices are each order's `n` in turn. If one is refused, none runs."""
        started, generation = time.monotonic(), Generation(id or uuid.uuid4().hex, self._ended)
        try:
            for prepared in prompts:
                order, request, new_reader = prepared.order, prepared.request, prepared.new_reader
                for repeat in range(order.n):
                    index = len(generation.choices)
                    sampling = replace(request.sampling, seed=request.sampling.seed ^ repeat)
                    own = replace(request, id=f"{generation.id}-{index}", sampling=sampling)
                    stream = await self._backend.open(own, order.live, session)
                    tally = Tally(len(request.prompt), started, stream.worker)
                    choice = Choice(index, own.prompt, new_reader(), tally)
                    generation.add(choice, stream, repeats_prompt=repeat > 0)
        except BaseException:
            generation.close()
            raise
        return generation

    async def run(self, order: Order) -> None:
        """For its effect on the cache: the reply is dropped."""
        with closing(await self.start(await offload(self.prepare, [order]))) as generation:
            await generation.take_all()
