"""What the host tells the device about a step. All but the page table goes in one copy."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.rope import RotaryEmbedding
from moeray.workers.models.step import Capacity, Span
from moeray.workers.spec import ModelSpec, Rope

ALIGNMENT = 16  # values. A GPU's kernels are compiled again for each alignment of a tensor.
INTEGERS = 5  # for each token


class Arrays(NamedTuple):
    """Views of one run of memory. Their places depend only on the tokens, as a replay needs."""

    tokens: Tensor
    positions: Tensor
    owners: Tensor
    slots: Tensor
    snapshots: Tensor
    cos_sin: Mapping[Rope, Tensor]
    logit_rows: Tensor  # all the rest

    @classmethod
    def within(cls, memory: Tensor, float32: Any, count: int, ropes: Collection[Rope]) -> "Arrays":
        rows = _aligned(count)
        at, cos_sin = INTEGERS * rows, {}
        tokens, positions, owners, slots, snapshots = memory[:at].reshape(INTEGERS, rows)[:, :count]
        for rope in ropes:
            cos_sin[rope] = (
                memory[at : at + count * rope.dims].view(float32).reshape(count, rope.dims)
            )
            at += rows * rope.dims
        return cls(tokens, positions, owners, slots, snapshots, cos_sin, memory[at:])


class Prepared(NamedTuple):
    """On the host. Its `tokens`, a part of `memory`, have yet to be filled in."""

    shape: object
    memory: NDArray[np.int32]
    tokens: NDArray[np.int32]
    pages: NDArray[np.int32]


class Inputs:
    def __init__(self, ops: Ops, spec: ModelSpec, capacity: Capacity) -> None:
        self._ops, self._has_slots = ops, spec.has_sequence_state
        self._ropes = {rope: RotaryEmbedding(rope) for rope in _ropes(spec)}
        size = _size(capacity.step_tokens, capacity.step_logits, self._ropes)
        self._memory = ops.zeros((size,), "int32")
        self._float32 = ops.zeros((1,)).dtype
        self.page_table = ops.zeros((capacity.step_spans, capacity.sequence_pages), "int32")
        self._expected: Prepared | None = None

    def of(self, tokens: int) -> Arrays:
        """On the device, for a step of that many."""
        return Arrays.within(self._memory, self._float32, tokens, self._ropes)

    def write(self, spans: Sequence[Span], logit_rows: Sequence[int]) -> None:
        ready = self._expected
        if not ready or ready.shape != _shape(spans, logit_rows):
            ready = self._prepare(spans, logit_rows)
        np.concatenate([span.tokens for span in spans], out=ready.tokens)
        self._ops.write(ready.memory, self._memory[: len(ready.memory)])
        self._ops.write(ready.pages, self.page_table[: len(spans), : ready.pages.shape[1]])

    def expect_after(self, spans: Sequence[Span]) -> None:
        """Prepare for a further token of each, while the device works on these."""
        following = [Span([0], s.stop, s.pages, slot=s.slot, grids=s.grids) for s in spans]
        self._expected = self._prepare(following, range(len(spans)))

    def _prepare(self, spans: Sequence[Span], logit_rows: Sequence[int]) -> Prepared:
        counts = [len(span.tokens) for span in spans]
        memory = np.zeros(_size(sum(counts), len(logit_rows), self._ropes), np.int32)
        own = Arrays.within(memory, np.float32, sum(counts), self._ropes)
        np.concatenate([np.arange(span.start, span.stop) for span in spans], out=own.positions)
        own.owners[:] = np.arange(len(spans)).repeat(counts)
        if self._has_slots:
            own.slots[:], own.snapshots[:] = np.repeat([s.slot for s in spans], counts), -1
            for span, end in zip(spans, np.cumsum(counts), strict=True):
                for tokens, slot in span.snapshots:
                    own.snapshots[end - 1 - (span.stop - tokens)] = slot
        locate = partial(_in_grids, spans) if any(span.grids for span in spans) else None
        for rope, embedding in self._ropes.items():
            own.cos_sin[rope][:] = embedding.cos_sin(
                own.positions, locate if rope.sections else None
            )
        own.logit_rows[:] = logit_rows
        return Prepared(_shape(spans, logit_rows), memory, own.tokens, page_table(spans))


def _in_grids(spans: Sequence[Span], places: NDArray[np.int32]) -> NDArray[np.int32]:
    positions, row = np.tile(places, (3, 1)), 0
    for span in spans:
        own = slice(row, row := row + len(span.tokens))
        if span.grids:
            positions[:, own] = span.grids.positions(places[own])
    return positions


def _shape(spans: Sequence[Span], logit_rows: Sequence[int]) -> object:
    """All that a step's inputs depend on, but for its tokens."""
    each = [(s.start, s.stop, s.pages[:], s.slot, [*s.snapshots], s.grids) for s in spans]
    return each, [*logit_rows]


def page_table(spans: Sequence[Span]) -> NDArray[np.int32]:
    table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    return table


def input_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    size = _size(capacity.step_tokens, capacity.step_logits, _ropes(spec))
    return 4 * (size + capacity.step_spans * capacity.sequence_pages)


def _ropes(spec: ModelSpec) -> set[Rope]:
    return {rope for mixer in spec.mixers for rope in mixer.ropes()}


def _size(tokens: int, logits: int, ropes: Collection[Rope]) -> int:
    return _aligned(tokens) * (INTEGERS + sum(rope.dims for rope in ropes)) + logits


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
