"""One reply: an engine's events to the pieces that every API is written from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from moeray.cluster.api.spacing import marked
from moeray.cluster.channels.stream import Unavailable
from moeray.cluster.text import Answer, Call, Part, Reader, Thought
from moeray.workers.engine.messages import Event, Finish, Score
from moeray.workers.errors import UserError

FAILURES = ("cancelled", "unavailable", "error")


class GenerationFailed(Exception):
    """The engine gave up on a request that was in order."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A token, and the parts that it made final. Those may be none, or include earlier tokens'."""

    choice: int
    parts: Sequence[Part]
    token: int | None  # None in a reply of no tokens
    logprob: float | None
    top_logprobs: Sequence[tuple[int, float]]
    finish: Finish | None  # "stop" or "length", on the last


@dataclass
class Tally:
    prompt_tokens: int
    started: float
    worker: str = ""
    cached_tokens: int = 0
    computed_tokens: int = 0  # of the prompt, cached ones included
    completion_tokens: int = 0
    first_token_at: float | None = None
    finish: Finish | None = None


@dataclass
class Choice:
    index: int
    prompt: Sequence[int]
    reader: Reader
    tally: Tally
    prompt_scores: list[Score] = field(default_factory=list)  # whole by the first piece
    _thoughts: list[str] = field(default_factory=list)
    _answered: bool = False

    def read(self, event: Event) -> Piece | None:
        tally = self.tally
        if event.finish in FAILURES:
            tally.finish = event.finish
            if event.invalid:
                raise UserError(event.error)
            kind = Unavailable if event.finish == "unavailable" else GenerationFailed
            raise kind(event.error or "The request was cancelled.")
        tally.cached_tokens = event.cached_tokens
        self.prompt_scores += event.prompt_scores
        if event.token is None and not event.finish:
            tally.computed_tokens = min(event.computed, tally.prompt_tokens)
            return None
        tally.computed_tokens = tally.prompt_tokens
        if event.token is not None:
            tally.completion_tokens += 1
            tally.first_token_at = tally.first_token_at or time.monotonic()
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
        return [marked(part) if isinstance(part, Call) else part for part in parts]
