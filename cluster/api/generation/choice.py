"""One reply: an engine's events to the pieces that every API is written from."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgpack

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.metrics import FAILURES, Tally
from moeray.cluster.api.requests.spacing import marked
from moeray.cluster.text import Answer, Call, Part, Reader, Thought
from moeray.workers.engine.messages import Event, Finish, Request, Score


@dataclass(frozen=True, slots=True)
class Piece:
    """A token, and the parts that it made final. Those may be none, or include earlier tokens'."""

    choice: int
    parts: Sequence[Part]
    token: int | None  # None in a reply of no tokens
    logprob: float | None
    top_logprobs: Sequence[tuple[int, float]]
    finish: Finish | None  # "stop" or "length", on the last


class Scores:
    """Those of a prompt's tokens. Packed, they take a tenth of the memory."""

    def __init__(self, count: int) -> None:
        self.missing = count
        self._batches: list[bytes] = []

    def extend(self, scores: Sequence[Score]) -> None:
        self._batches.append(msgpack.packb(scores))
        self.missing -= len(scores)

    def __iter__(self) -> Iterator[Score]:
        return chain.from_iterable(map(msgpack.unpackb, self._batches))


@dataclass
class Choice:
    index: int
    request: Request
    reader: Reader
    tally: Tally
    prompt_scores: Scores  # whole by the first piece
    repeats: bool  # the prompt of the choice before it, whose scores it shares
    hides_thoughts: bool = False
    _thoughts: list[str] = field(default_factory=list)
    _answered: bool = False

    @property
    def awaits_scores(self) -> bool:
        return self.repeats and self.prompt_scores.missing > 0

    def read(self, event: Event) -> Piece | None:
        tally = self.tally
        if event.finish in FAILURES:
            tally.finish = event.finish
            status = 400 if event.invalid else 503 if event.finish == "unavailable" else 500
            raise ApiError(status, event.error or "The request was cancelled.")
        tally.cached_tokens = event.cached_tokens
        if event.prompt_scores:
            self.prompt_scores.extend(event.prompt_scores)
        if event.token is None and not event.finish:
            tally.computed_tokens = min(event.computed, tally.prompt_tokens)
            return None
        tally.computed_tokens = tally.prompt_tokens
        if event.token is not None:
            tally.completion_tokens += 1
            tally.last_token_at = time.monotonic()
            tally.first_token_at = tally.first_token_at or tally.last_token_at
        parts = self._parts(event)
        tally.finish = "stop" if self.reader.stopped else event.finish
        return Piece(
            self.index, parts, event.token, event.logprob, event.top_logprobs, tally.finish
        )

    def _parts(self, event: Event) -> list[Part]:
        ends = event.finish == "stop"
        parts = [] if ends or event.token is None else self.reader.push(event.token)
        if event.finish:
            parts += self.reader.finish(cut_short=not ends)
        for part in parts:
            if isinstance(part, Thought):
                self._thoughts.append(part.text)
            else:
                self._answered = True
        # A model that ends on a thought has put its answer there. Agents hang on an empty turn.
        if ends and self._thoughts and not (self._answered or self.reader.stopped):
            parts.append(Answer("".join(self._thoughts)))
        if self.hides_thoughts:
            parts = [part for part in parts if not isinstance(part, Thought)]
        return [marked(part) if isinstance(part, Call) else part for part in parts]
