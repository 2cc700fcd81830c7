"""A tensor as it lies in a checkpoint file."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# By format: the columns in a block, and its bytes.
_BLOCKS = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {"INT4": (32, 16)}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A row-major matrix. A vector is one row."""

    path: Path
    offset: int
    format: str  # GGUF's name for the type (BF16, Q4_K...), or INT4
    rows: int
    columns: int
    scales: "StoredTensor | None" = None  # INT4's, one for each block, which lie elsewhere

    @property
    def row_bytes(self) -> int:
        return self._bytes_before(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def row_range(self, start: int, stop: int) -> "StoredTensor":
        return replace(
            self,
            offset=self.offset + start * self.row_bytes,
            rows=stop - start,
            scales=self.scales and self.scales.row_range(start, stop),
        )

    def raw(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Each row's bytes for these columns, which are whole blocks, then any separate scales.

        The file stays mapped for as long as the array lives.
        """
        stop = self.columns if stop is None else stop
        rows = np.memmap(self.path, np.uint8, "r", self.offset, (self.rows, self.row_bytes))
        blocks = rows[:, self._bytes_before(start) : self._bytes_before(stop)]
        if self.scales is None:
            return blocks
        width, _ = _BLOCKS[self.format]
        return np.hstack([blocks, self.scales.raw(start // width, stop // width)])

    def floats(self) -> NDArray[np.float32]:
        if self.scales is None:
            return np.array(gguf.dequantize(self.raw(), gguf.GGMLQuantizationType[self.format]))
        pairs = self.raw()[:, : self.row_bytes]
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(self.rows, self.scales.columns, -1)
        values = (codes.astype(np.float32) - 8) * self.scales.floats()[..., None]
        return values.reshape(self.rows, self.columns)

    def _bytes_before(self, column: int) -> int:
        width, size = _BLOCKS[self.format]
        return column // width * size
