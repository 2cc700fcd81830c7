"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import pages_for
from moeray.workers.spec import ModelSpec

# A copy of one page: an array of [layers, rows] for each of the spec's `page_stacks`. A row is as
# kernels/kv.py describes. An MTP layer adds one of its own.
Page: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; `pages` already hold every earlier one
    pages: Sequence[int]  # covers positions 0 to start + len(tokens)
    logits: int = 1  # how many of the last tokens need logits
    slot: int = (
        0  # of the sequence, below `step_spans`. It holds what was committed before `start`.
    )

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a model's buffers are allocated for."""

    pages: int
    context: int  # tokens in one sequence
    step_tokens: int = 1024
    step_spans: int = 64
    step_logits: int = 64
    kv_dtype: KvDtype = "bf16"

    @property
    def sequence_pages(self) -> int:
        return pages_for(self.context)


class Model(Protocol):
    """Only one thread may call it."""

    spec: ModelSpec
    capacity: Capacity

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Write the spans' KV and return their logits, [rows, vocabulary], in span order.

        The result is valid until the next call. Only the spans' own positions are written, and no
        slot advances, so a step that raises ExpertsUnavailable is undone by not counting it.
        """

    def commit(self, counts: Sequence[int]) -> None:
        """Right after `forward`: advance each span's slot by that many of its first tokens."""

    def read_page(self, page: int) -> Page: ...

    def write_page(self, page: int, arrays: Page) -> None: ...
