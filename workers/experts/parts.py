"""What one worker holds of an expert's stored matrices."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import TYPES, Matrix, blank_matrix, packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize, packed_format
from moeray.workers.checkpoints.stored import Read, StoredTensor
from moeray.workers.experts.packed import PART_NAMES
from moeray.workers.experts.slices import expert_slice
from moeray.workers.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows of a stored matrix, or some columns."""

    stored: StoredTensor
    first_column: int
    columns: int
    format: str

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.format, self.stored.rows, self.columns)

    @property
    def whole(self) -> bool:
        """Whether it takes all of each row."""
        return self.columns == self.stored.columns

    @property
    def stored_bytes(self) -> int:
        return self.stored.nbytes * self.columns // self.stored.columns

    def raw(self, read: Read) -> NDArray[np.uint8]:
        """Its whole rows."""
        if not self.stored.rows:
            return np.empty((0, TYPES[self.stored.format].row_bytes(self.columns)), np.uint8)
        return self.stored.read_by(read).raw()


def placed(parts: list[Part], place: NDArray[np.uint8]) -> list[Matrix]:
    """An expert's matrices, one after another."""
    matrices = []
    for part in parts:
        memory, place = place[: (size := part.nbytes)], place[size:]
        matrices.append(blank_matrix(part.format, part.stored.rows, part.columns, memory))
    return matrices


@dataclass(frozen=True)
class ShardSlice:
    """Slice `index` of `count`, of every expert."""

    checkpoint: Checkpoint
    index: int = 0
    count: int = 1
    quantize: Quantize = None

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec

    def columns(self, layer: int, expert: int) -> range:
        """Of the intermediate dimension."""
        down = self.checkpoint.tensors[f"blk.{layer}.ffn_down_exps.{expert}"]
        return expert_slice(down, expert, self.index, self.count)

    def parts(self, layer: int, expert: int) -> list[Part]:
        """Its gate, up and down."""
        own, (*cut, down) = self.columns(layer, expert), self._stored(layer, expert)
        views = [(each.row_range(own.start, own.stop), 0, each.columns) for each in cut]
        views.append((down, own.start, len(own)))
        return [Part(*view, packed_format(view[0], self.quantize)) for view in views]

    def sizes(self, layer: int, experts: Iterable[int] | None = None) -> list[int]:
        """Packed, of each of `experts`, or of all."""
        known: dict[object, int] = {}  # the slices repeat
        sizes = []
        for expert in range(self.spec.routing.experts) if experts is None else experts:
            kind = expert % self.count, *(each.format for each in self._stored(layer, expert))
            if kind not in known:
                known[kind] = sum(part.nbytes for part in self.parts(layer, expert))
            sizes.append(known[kind])
        return sizes

    def nbytes(
        self, layers: Iterable[int] | None = None, experts: Collection[int] | None = None
    ) -> int:
        layers = self.spec.expert_layers if layers is None else layers
        return sum(sum(self.sizes(layer, experts)) for layer in layers)

    def _stored(self, layer: int, expert: int) -> list[StoredTensor]:
        return [self.checkpoint.tensors[f"blk.{layer}.{name}.{expert}"] for name in PART_NAMES]
