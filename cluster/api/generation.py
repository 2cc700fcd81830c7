"""The one request and the one stream of output that every API translates to and from."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moeray.cluster.api.backend import Backend, Stream, Unavailable
from moeray.cluster.api.model import Prompt, ServedModel
from moeray.cluster.text import Answer, Reader
from moeray.workers.engine.messages import Event, Finish, Request, Sampling


class GenerationFailed(Exception):
    """The engine gave up on a request that was in order."""


@dataclass(frozen=True)
class Order:
    prompt: Prompt
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the `Sampling` that was given
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    streamed: bool = False


@dataclass(frozen=True, slots=True)
class Piece:
    """A token, and the text that it made final. That may be none, or include earlier tokens'."""

    text: str
    token: int
    logprob: float | None
    top_logprobs: Sequence[tuple[int, float]]
    finish: Finish | None  # "stop" or "length", on the last


@dataclass
class Tally:
    prompt_tokens: int
    started: float
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_at: float | None = None
    finish: Finish | None = None


class Generation:
    """Iterate for its pieces, in the batches in which they arrive. Always `close` it."""

    def __init__(
        self,
        id: str,
        stream: Stream,
        text: Reader,
        tally: Tally,
        ended: Callable[[Tally], None],
    ) -> None:
        self.id = id
        self.tally = tally
        self._stream = stream
        self._text = text
        self._ended = ended

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        while self.tally.finish is None:
            pieces, failure = [], None
            for event in await self._stream.take():
                if event.token is None:
                    self.tally.finish, failure = event.finish, event
                else:
                    pieces.append(self._piece(event, event.token))
                if self.tally.finish:
                    break
            if pieces:
                yield pieces
            if failure:
                kind = Unavailable if failure.finish == "unavailable" else GenerationFailed
                raise kind(failure.error or "The request was cancelled.")

    def close(self) -> None:
        self._stream.close()
        self.tally.finish = self.tally.finish or "cancelled"
        self._ended(self.tally)

    def _piece(self, event: Event, token: int) -> Piece:
        tally = self.tally
        tally.completion_tokens += 1
        tally.cached_tokens = event.cached_tokens
        tally.first_token_at = tally.first_token_at or time.monotonic()
        parts = [] if event.finish == "stop" else self._text.push(token)
        if event.finish:
            parts += self._text.finish(cut_short=event.finish == "length")
        text = "".join(part.text for part in parts if isinstance(part, Answer))
        tally.finish = "stop" if self._text.stopped else event.finish
        return Piece(text, token, event.logprob, event.top_logprobs, tally.finish)


class Generator:
    def __init__(
        self, model: ServedModel, backend: Backend, seed: int | None, ended: Callable[[Tally], None]
    ) -> None:
        self.model = model
        self._backend = backend
        self._seeds = random.Random(seed)  # for requests that bring none
        self._ended = ended

    async def start(self, order: Order) -> Generation:
        started, model = time.monotonic(), self.model
        vocabulary = model.card.vocabulary
        defaults = {"seed": self._seeds.getrandbits(63), **vocabulary.sampling}
        model.require_known(order.stop_tokens)
        request = Request(
            uuid.uuid4().hex,
            await asyncio.to_thread(model.encode, order.prompt),
            Sampling(**defaults | dict(order.sampling)),
            order.max_tokens and min(order.max_tokens, model.card.longest),
            [*order.stop_tokens, *(() if order.ignore_eos else vocabulary.stop_ids)],
            cache_salt=order.cache_salt,
        )
        stream = await self._backend.open(request, live=order.streamed or bool(order.stop))
        text = Reader(model.tokenizer, order.stop)
        tally = Tally(len(request.prompt), started)
        return Generation(request.id, stream, text, tally, self._ended)
