"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import pages_for
from moeray.workers.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; `pages` already hold every earlier one
    pages: Sequence[int]  # covers positions 0 to start + len(tokens)
    logits: int = 1  # how many of the last tokens need logits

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

        The result is valid until the next call. Only the spans' own positions are written, so a
        step that raises ExpertsUnavailable is rolled back by not counting it.
        """

    def read_page(self, page: int) -> dict[str, NDArray[Any]]:
        """A copy of one page: named arrays, each [layers, PAGE_TOKENS] rows of kernels/kv.py.

        With a next-token layer there is also its "state", [1, 1, hidden].
        """

    def write_page(self, page: int, arrays: dict[str, NDArray[Any]]) -> None: ...
