"""The replies to one HTTP request: from the engine's events to one stream of pieces."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from moeray.cluster.api.generation.choice import Choice, Piece
from moeray.cluster.api.images.store import Lease
from moeray.cluster.api.metrics import FAILURES, Tally
from moeray.cluster.channels.stream import Stream
from moeray.workers.engine.messages import QueueFull, Request
from moeray.workers.errors import UserError

CHOICES_AT_ONCE = 16  # a step's time grows with its streams, and other clients wait for it
EVENTS_AT_ONCE = 64  # between turns of the event loop
MOST_HELD = 1 << 20  # tokens and their alternatives, in a reply that is not streamed
RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many replies it has."""

    prompt: int
    cached: int  # of the prompt
    computed: int  # of the prompt, so far, cached tokens included
    completion: int
    thought: int  # of the completion


class Generation:
    """Always `close` it."""

    def __init__(
        self,
        id: str,
        choices: Sequence[Choice],
        open: Callable[[Request], Awaitable[Stream]],
        ended: Callable[[Tally], None],
        lease: Lease,
    ) -> None:
        self.id, self.choices = id, choices
        self.lost_tokens = 0  # of the conversation's earlier prompt, to a changed history
        self._open, self._ended, self._lease = open, ended, lease
        self._unopened = dict(enumerate(choices))
        self._streams: dict[int, Stream] = {}  # of the choices under way
        self._arrived = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._retry_at = 0.0

    @property
    def done(self) -> bool:
        return not (self._streams or self._unopened)

    @property
    def usage(self) -> Usage:
        prompts = [choice.tally for choice in self.choices if not choice.repeats]
        return Usage(
            sum(tally.prompt_tokens for tally in prompts),
            sum(tally.cached_tokens for tally in prompts),
            sum(tally.computed_tokens for tally in prompts),
            sum(choice.tally.completion_tokens for choice in self.choices),
            sum(choice.reader.thought_tokens for choice in self.choices),
        )

    async def start(self) -> None:
        """Raises if the first choices are refused."""
        await self._open_more()

    async def take(self, until: float | None = None) -> list[Piece]:
        """Return by the loop's time `until`, if with nothing. A failure follows earlier pieces."""
        if until is not None and self._alarm is None:  # a new timer for each token would be dear
            self._alarm = asyncio.get_running_loop().call_at(until, self._wake)
        try:
            await self._open_more()
        except QueueFull:  # it was accepted, so it waits its turn
            await asyncio.sleep(RETRY_SECONDS)
            return []
        await (asyncio.sleep(0) if self._arrived.is_set() else self._arrived.wait())
        self._arrived.clear()
        pieces: list[Piece] = []
        for index, stream in list(self._streams.items()):
            choice = self.choices[index]
            while stream.events and not choice.tally.finish:
                if len(pieces) == EVENTS_AT_ONCE or (
                    pieces and stream.events[0].finish in FAILURES
                ):
                    self._arrived.set()
                    return pieces
                if piece := choice.read(stream.events.popleft()):
                    pieces.append(piece)
            if choice.tally.finish:
                self._streams.pop(index).close()  # a stop string ends it before the engine does
        return pieces

    async def take_all(self) -> list[Piece]:
        pieces, held = [], 0
        while not self.done:
            pieces += (more := await self.take())
            held += sum(1 + len(piece.top_logprobs) for piece in more)
            if held > MOST_HELD:
                raise UserError(
                    f"The reply has grown past {MOST_HELD:,} tokens and alternatives. "
                    "Stream it, or ask for fewer."
                )
        return pieces

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        for stream in self._streams.values():
            stream.close()
        self._streams.clear()
        self._lease.close()
        for choice in self.choices:
            choice.tally.finish = choice.tally.finish or "cancelled"
            if choice.index not in self._unopened:
                self._ended(choice.tally)

    async def _open_more(self) -> None:
        """Raises QueueFull only if no choice is under way."""
        for choice in list(self._unopened.values()):
            if len(self._streams) >= (CHOICES_AT_ONCE if time.monotonic() > self._retry_at else 1):
                return
            if choice.awaits_scores:
                continue
            try:
                self._streams[choice.index] = stream = await self._open(choice.request)
            except QueueFull:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                if self._streams:
                    return
                raise
            del self._unopened[choice.index]
            choice.tally.worker = stream.worker
            stream.ring(self._arrived)

    def _wake(self) -> None:
        self._alarm = None
        self._arrived.set()
