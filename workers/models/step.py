"""What the engine asks of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import pages_for
from moeray.workers.models.images import Grids, SpanEmbeddings
from moeray.workers.models.shortlist import Logits
from moeray.workers.spec import ModelSpec

# A copy of one page: an array of [layers, rows] for each of the spec's `page_stacks`. A row is as
# kernels/kv.py describes. An MTP layer adds one of its own.
Page: TypeAlias = dict[str, NDArray[Any]]

USUAL_STEP = 1024
PAUSE_SECONDS = 0.5  # how long a step runs before others get a turn, if its layers allow


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; `pages` already hold every earlier one
    pages: Sequence[int]  # covers positions 0 to start + len(tokens)
    logits: int = 1  # how many of the last tokens need logits
    # For a model with sequence state. The span advances `slot`, as `Batch` describes.
    slot: int = 0
    source: int | None = None  # a slot that is copied to that one first, and stays as it is
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens, slot): it gets the state after those
    # For a model with an n-gram table: the sequence's tokens, at least those before `start`.
    text: Sequence[int] = ()
    grids: Grids | None = None  # all the sequence's images, if it has any
    embeddings: SpanEmbeddings = ()  # of at least those that have tokens here

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False, slots=True)
class Progress:
    """A step that is taken some layers at a time."""

    spans: Sequence[Span]
    layer: int = 0  # the next
    # What that needs of the earlier ones, while other steps have the model's buffers.
    carried: dict[str, NDArray[Any]] = field(default_factory=dict)
    # With one for each row of logits, a device may answer with shortlists.
    temperatures: Sequence[float] = ()
    # It may then call this, while it works on the last layers.
    meanwhile: Callable[[], None] | None = None


@dataclass(frozen=True)
class Capacity:
    """The sizes that a model's buffers are allocated for."""

    pages: int
    context: int  # tokens in one sequence
    step_tokens: int = USUAL_STEP
    step_spans: int = 64
    step_logits: int = 64
    kv_dtype: KvDtype = "bf16"
    slots: int = 12  # if the model has sequence state
    # A step of one span may have this many, if they are more. It then goes a layer at a time.
    long_step_tokens: int = 0
    # On a CPU: the depths before which a prompt's step may have 2, 3... times USUAL_STEP.
    growth: tuple[int, ...] = ()

    @property
    def sequence_pages(self) -> int:
        return pages_for(self.context)

    @property
    def usual_step(self) -> int:
        return min(self.step_tokens, USUAL_STEP) if self.growth else self.step_tokens

    def step_at(self, depth: int) -> int:
        times = 1 + sum(depth < limit for limit in self.growth)
        return min(self.step_tokens, times * self.usual_step)

    @property
    def longest_step(self) -> int:
        return max(self.step_tokens, self.long_step_tokens)


class Model(Protocol):
    """Only one thread may call it."""

    spec: ModelSpec
    capacity: Capacity

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Write the spans' KV and return their logits, [rows, vocabulary], in span order.

        The result is valid until the next call. Only the spans' own positions are written, so a
        step that raises ExpertsUnavailable is undone by not counting it. That also holds for a
        slot, if its span has a `source` or at most REWIND_TOKENS.
        """
        logits = self.advance(Progress(spans), self.spec.layers)
        assert isinstance(logits, np.ndarray)
        return logits

    def advance(self, progress: Progress, layers: int) -> Logits | None:
        """`forward` through at most that many more layers. The last one gives the logits.

        Steps of other sequences may run in between. They change nothing of the result.
        """

    def read_page(self, page: int) -> Page: ...

    def write_page(self, page: int, arrays: Page) -> None: ...

    def read_snapshot(self, slot: int) -> NDArray[np.float32]:
        """A copy of what a slot holds after a whole page: every saved row, in the layers' order."""

    def write_snapshot(self, slot: int, values: NDArray[np.float32]) -> None: ...
