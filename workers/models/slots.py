"""State of a fixed size, with a slot for each sequence or snapshot."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.ngram_table import table_arrays
from moeray.workers.spec import ModelSpec, SequenceArray

PIECE_VALUES = 1024  # each array is a whole number of these, which threads copy side by side


class Slots:
    """Those of the layers in `held`, on their device."""

    def __init__(self, ops: Ops, spec: ModelSpec, count: int, held: range) -> None:
        self._ops = ops
        self._memory = ops.zeros((count, slot_bytes(spec, held) // 4))
        self.arrays: dict[int, dict[str, Tensor]] = {layer: {} for layer in held}
        self._saved: list[tuple[Tensor, slice]] = []  # with their place in the model's snapshot
        at, saved_at = 0, snapshot_bytes(spec, range(held.start)) // 4
        for layer in held:
            for name, array in _arrays(spec, layer).items():
                values = self._memory[:, at : at + array.rows * array.dims]
                self.arrays[layer][name] = values.reshape(count, array.rows, array.dims)
                at += _padded(array)
                if size := array.saved_rows * array.dims:
                    self._saved.append((values[:, -size:], slice(saved_at, saved_at + size)))
                    saved_at += size

    def copy(self, source: int, target: int) -> None:
        if self._memory.shape[1]:
            self._ops.copy(*(self._memory[s].reshape(-1, PIECE_VALUES) for s in (source, target)))

    def read(self, slot: int) -> NDArray[np.float32]:
        """Only its own layers' part of a snapshot."""
        parts = [self._ops.read(values[slot]) for values, _ in self._saved]
        return np.concatenate([np.empty(0, np.float32), *parts])

    def write(self, slot: int, snapshot: NDArray[np.float32]) -> None:
        """From the whole model's."""
        for values, place in self._saved:
            self._ops.write(snapshot[place], values[slot])


def slot_bytes(spec: ModelSpec, layers: Iterable[int] | None = None) -> int:
    return sum(4 * _padded(array) for array in _all_arrays(spec, layers))


def snapshot_bytes(spec: ModelSpec, layers: Iterable[int] | None = None) -> int:
    return sum(4 * array.saved_rows * array.dims for array in _all_arrays(spec, layers))


def _all_arrays(spec: ModelSpec, layers: Iterable[int] | None) -> list[SequenceArray]:
    layers = range(spec.layers) if layers is None else layers
    return [array for layer in layers for array in _arrays(spec, layer).values()]


def _arrays(spec: ModelSpec, layer: int) -> dict[str, SequenceArray]:
    table = spec.table_before(layer)
    return (table_arrays(spec, table) if table else {}) | spec.mixers[layer].sequence_arrays()


def _padded(array: SequenceArray) -> int:
    return -(-array.rows * array.dims // PIECE_VALUES) * PIECE_VALUES
