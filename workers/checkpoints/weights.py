"""From a checkpoint's tensors to packed weights on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import PANEL_ROWS, TYPES, Matrix, allocate, pack, packed_bytes
from moeray.kernels.ops import Ops, Tensor, Weights
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize, packed_format
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.table import DiskTable
from moeray.workers.spec import ModelSpec, NgramTable

Progress: TypeAlias = Callable[[int], None]  # told of each further count of checkpoint bytes


@dataclass(frozen=True)
class WeightLoader:
    """A `WeightSource`."""

    checkpoint: Checkpoint
    ops: Ops
    threads: ThreadPool
    quantize: Quantize = None
    progress: Progress | None = None
    memory: Callable[[int], NDArray[np.uint8]] = allocate  # for packed matrices
    prefix: str = ""

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec

    @property
    def tied_head(self) -> bool:
        return self.checkpoint.tied_head

    def layer(self, index: int) -> "WeightLoader":
        return replace(self, prefix=f"blk.{index}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def vector(self, name: str) -> Tensor:
        return self.constant(self._counted(name).floats().reshape(-1))

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        out = self.ops.zeros(values.shape)
        self.ops.write(np.ascontiguousarray(values), out)
        return out

    def matrix(self, name: str) -> Weights:
        return self.ops.place(self.packed(name))

    def table(self, spec: NgramTable) -> DiskTable:
        return DiskTable(spec, self.checkpoint.table, self.threads)

    def formats(self, name: str) -> tuple[str, str]:
        tensor = self._stored(name)
        return tensor.format, packed_format(tensor, self.quantize)

    def floats(self, name: str, also_packed: bool = False) -> NDArray[np.float32]:
        return (self._stored(name) if also_packed else self._counted(name)).floats()

    def packed(self, name: str, rows: NDArray[np.intp] | None = None) -> Matrix:
        tensor, (stored, to) = self._counted(name), self.formats(name)
        if rows is None:
            return self._pack_rows(stored, tensor.raw(), tensor.columns, to)
        groups = rows.reshape(-1, TYPES[stored].interleaved_rows)
        # Only a delta net's gates part interleaved rows. They are too few for the plan to count.
        if (groups[:, 0] % groups.shape[1]).any() or (np.diff(groups) != 1).any():
            return self.pack(tensor.floats()[rows], "F32")
        return self._pack_rows(stored, tensor.raw()[rows], tensor.columns, to)

    def packed_in_parts(self, name: str, parts: int) -> Matrix:
        tensor, (stored, to) = self._counted(name), self.formats(name)
        raw, columns = tensor.raw(), tensor.columns // parts
        panels = -(-tensor.rows // PANEL_ROWS) * parts
        memory = self.memory(packed_bytes(to, panels * PANEL_ROWS, columns))
        for part, own in enumerate(np.split(memory, parts)):
            pack(stored, raw, columns, self.threads, first_column=part * columns, to=to, memory=own)
        return Matrix(to, panels * PANEL_ROWS, columns, memory.reshape(panels, -1))

    def pack(self, values: NDArray[np.float32], format: str) -> Matrix:
        values = np.ascontiguousarray(values)
        return self._pack_rows("F32", values.view(np.uint8), values.shape[1], format)

    def _stored(self, name: str) -> StoredTensor:
        return self.checkpoint.tensors[self.prefix + name]

    def _counted(self, name: str) -> StoredTensor:
        tensor = self._stored(name)
        if self.progress:
            self.progress(tensor.nbytes)
        return tensor

    def _pack_rows(self, format: str, raw: NDArray[np.uint8], columns: int, to: str) -> Matrix:
        memory = self.memory(packed_bytes(to, len(raw), columns))
        return pack(format, raw, columns, self.threads, to=to, memory=memory)
