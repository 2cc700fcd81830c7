"""One worker's slice of every routed expert."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.cpu import Pool
from moeray.kernels.matrix import FORMATS, Matrix, allocate, pack, packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.weights import Progress, Quantize, packed_format

READ_AHEAD = 8  # matrices that the disk fetches while earlier ones are packed


@dataclass(frozen=True, slots=True)
class Part:
    """What a worker holds of a stored matrix: some rows, or some columns."""

    stored: StoredTensor
    first_column: int
    columns: int
    format: str

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.format, self.stored.rows, self.columns)

    def raw(self) -> NDArray[np.uint8]:
        layout = FORMATS[self.stored.format]
        start, size = (
            n // layout.block * layout.source_bytes for n in (self.first_column, self.columns)
        )
        if not self.stored.rows:
            return np.empty((0, size), np.uint8)
        return self.stored.raw()[:, start : start + size]


def expert_slice(down: StoredTensor, expert: int, index: int, count: int) -> range:
    """A worker's share of the intermediate dimension, in whole blocks. Remainders rotate."""
    block = FORMATS[down.format].block
    each, left_over = divmod(down.columns // block, count)
    sizes = [each + ((worker - expert * left_over) % count < left_over) for worker in range(count)]
    first = sum(sizes[:index])
    return range(first * block, (first + sizes[index]) * block)


def _parts(
    checkpoint: Checkpoint, layer: int, index: int, count: int, quantize: Quantize
) -> Iterator[Part]:
    """Each expert's gate, up and down."""
    for expert in range(checkpoint.spec.routing.experts):
        names = [f"blk.{layer}.ffn_{part}_exps.{expert}" for part in ("gate", "up", "down")]
        share = expert_slice(checkpoint.tensors[names[2]], expert, index, count)
        for name in names:
            stored = checkpoint.tensors[name]
            format = packed_format(name, stored.format, quantize)
            if name == names[2]:
                yield Part(stored, share.start, len(share), format)
            else:
                yield Part(stored.row_range(share.start, share.stop), 0, stored.columns, format)


def shard_bytes(
    checkpoint: Checkpoint,
    index: int,
    count: int,
    quantize: Quantize = None,
    layers: Iterable[int] | None = None,
) -> int:
    return sum(
        part.nbytes
        for layer in (checkpoint.spec.expert_layers if layers is None else layers)
        for part in _parts(checkpoint, layer, index, count, quantize)
    )


class ExpertShard:
    """Slice `index` of `count`. The results of all the slices add up to the experts' sum."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pool: Pool,
        index: int = 0,
        count: int = 1,
        quantize: Quantize = None,
        progress: Progress | None = None,
        layers: Iterable[int] | None = None,
    ) -> None:
        self.spec = checkpoint.spec
        self.pool = pool
        self._first_columns: dict[int, list[int]] = {}
        self._matrices: dict[int, list[tuple[Matrix, Matrix, Matrix]]] = {}
        for layer in self.spec.expert_layers if layers is None else layers:
            parts = list(_parts(checkpoint, layer, index, count, quantize))
            packed = list(self._load(parts, progress))
            self._first_columns[layer] = [down.first_column for down in parts[2::3]]
            self._matrices[layer] = list(zip(packed[::3], packed[1::3], packed[2::3], strict=True))
        self.native = _native.Shard(self.spec.hidden, self._matrices)

    def slice(self, layer: int, expert: int) -> tuple[int, Matrix, Matrix, Matrix]:
        """Where this worker's share of the intermediate dimension starts; gate, up and down."""
        return self._first_columns[layer][expert], *self._matrices[layer][expert]

    def compute(
        self,
        layer: int,
        hidden: NDArray[np.float32],
        ids: NDArray[np.int32],
        weights: NDArray[np.float32],
        out: NDArray[np.float32],
    ) -> None:
        self.native.compute(self.pool, layer, hidden, ids, weights, out)

    def _load(self, parts: list[Part], progress: Progress | None) -> Iterator[Matrix]:
        memory = allocate(sum(part.nbytes for part in parts))
        for position, part in enumerate(parts):
            if position + READ_AHEAD < len(parts):
                _advise(parts[position + READ_AHEAD].stored, os.POSIX_FADV_WILLNEED)
            stored, mine, memory = part.stored, memory[: part.nbytes], memory[part.nbytes :]
            yield pack(
                stored.format, part.raw(), part.columns, self.pool, to=part.format, memory=mine
            )
            # Cached file pages would crowd out the huge pages that the weights need.
            _advise(stored, os.POSIX_FADV_DONTNEED)
            if progress:
                progress(stored.nbytes * part.columns // stored.columns)


def _advise(tensor: StoredTensor, advice: int) -> None:
    if tensor.nbytes:  # a length of zero would mean the rest of the file
        with tensor.path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), tensor.offset, tensor.nbytes, advice)
