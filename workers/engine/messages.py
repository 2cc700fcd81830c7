"""What goes in and out of an engine. Every field is plain data, so that msgpack can carry it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from moeray.workers.engine.keys import image_digest

Finish = Literal["stop", "length", "cancelled", "unavailable", "error"]
Score = tuple[float, Sequence[tuple[int, float]]]  # a token's logprob, and the likeliest tokens
# Where a prompt leaves the model: in a thought, free to begin one, or past any.
Opening = Literal["thinking", "free", "answering"]
# Seconds between a request's tokens: the upper bounds of all buckets but the last.
TOKEN_GAPS = [float(f"{step}e{power}") for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7.5)]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in this order: penalties, logit_bias, guidance, temperature, top_k, top_p, min_p."""

    seed: int = 0  # with a token's position, the only source of randomness
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # counts generated tokens
    frequency_penalty: float = 0.0  # counts generated tokens
    repetition_penalty: float = 1.0  # counts the prompt too
    logprobs: int | None = None  # how many alternatives to report, from the model's raw logits
    logit_bias: Sequence[tuple[int, float]] = ()  # (token, added to its logit); -inf bans it
    min_tokens: int = 0  # generated before a stop token may be
    penalty_window: int = 0  # the penalties count only this many of the latest tokens; 0 counts all


@dataclass(frozen=True, slots=True)
class Guidance:
    """Holds a reply to a form: a thought of limited length, then an answer that fits a grammar."""

    grammar: str | None = None  # in llguidance's Lark; once it is complete, a stop token follows
    opening: Opening = "answering"
    thinking_budget: int | None = None  # tokens, after which `thought_end` is forced
    thought_start: int | None = None
    thought_end: Sequence[int] = ()
    thought_exits: Sequence[int] = ()  # tokens that end a thought by beginning a tool call


@dataclass(frozen=True, slots=True)
class Image:
    """A picture, or one tile of it. `prompt[start:stop]` are its placeholders, row by row.

    Making one hashes its pixels, so keep that off an event loop.
    """

    start: int
    rows: int  # of tokens
    columns: int
    width: int  # in pixels, as the tower takes them
    height: int
    pixels: bytes = field(repr=False)  # RGB, row by row. The link leaves them out until asked.
    digest: bytes = b""  # of all but `start`

    def __post_init__(self) -> None:
        if not self.digest:
            shape = self.rows, self.columns, self.width, self.height
            object.__setattr__(self, "digest", image_digest(shape, self.pixels))

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def stop(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None runs to the end of the context
    stop_tokens: Sequence[int] = ()  # empty for ignore_eos
    generated: Sequence[int] = ()  # to resume a stream; these count towards max_tokens
    cache_salt: str = ""  # requests share a prefix only if their salts are equal
    scores_prompt: bool = False  # report the prompt's logprobs, which no cache holds
    reports_progress: bool = False  # send an event for each chunk of the prompt
    guidance: Guidance | None = None
    group: str = ""  # the choices of one HTTP request, which give way to other requests
    first_thought: int = 0  # where in the prompt, if it has one; a later turn may drop it
    images: Sequence[Image] = ()  # in the prompt's order


@dataclass(frozen=True, slots=True)
class Event:
    """A new token, the end of a request, or both; with neither, progress through the prompt.

    Each request ends exactly once.
    """

    request_id: str
    token: int | None = None  # with finish "stop", this is the stop token
    finish: Finish | None = None
    cached_tokens: int = 0  # of the prompt
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()  # likeliest first
    error: str | None = None  # why, with finish "unavailable" or "error"
    computed: int = 0  # with progress: the leading tokens that are done, cached ones included
    # With `scores_prompt`: those of the prompt's next tokens. The first token has none.
    prompt_scores: Sequence[Score] = ()
    resumable: bool = False  # with a failure: the engine is gone, and another could go on
    invalid: bool = False  # with finish "error": the request itself is at fault


@dataclass(slots=True)
class Stats:
    """Gauges, then totals since the engine started."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    used_pages: int = 0  # held by a request
    unsaved_pages: int = 0  # on their way to the store
    failure: str | None = None  # why the engine has stopped for good
    steps: int = 0
    step_seconds: float = 0.0
    prefilled_tokens: float = 0.0  # a step's count in shares, as it goes through the layers
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of prompt_tokens, those found in the pool or the store
    restored_tokens: int = 0  # read from the store
    unresumable_tokens: int = 0  # whose KV was found, but no snapshot after them
    generated_tokens: int = 0
    encoded_images: int = 0  # each tile counts
    drafts: int = 0  # verified; at most one for each request and step
    draft_tokens: int = 0
    accepted_tokens: int = 0  # of draft_tokens
    preemptions: int = 0
    shifted_tokens: int = 0  # dropped from full contexts
    voided_steps: int = 0
    store_errors: int = 0
    token_gaps: Sequence[int] = ()  # how many fell in each bucket of TOKEN_GAPS
    token_gap_seconds: float = 0.0


class QueueFull(Exception):
    """The engine holds as many requests as it may. Try again later."""
