"""A tensor as it lies in a checkpoint file."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A row-major matrix. A vector is one row."""

    path: Path
    offset: int
    format: str  # GGUF's name for the type: BF16, Q4_K...
    rows: int
    columns: int

    @property
    def row_bytes(self) -> int:
        block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.format]]
        return self.columns // block_columns * block_bytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def row_range(self, start: int, stop: int) -> "StoredTensor":
        return replace(self, offset=self.offset + start * self.row_bytes, rows=stop - start)

    def raw(self) -> NDArray[np.uint8]:
        """The bytes, [rows, row_bytes], mapped for as long as the array lives."""
        return np.memmap(self.path, np.uint8, "r", self.offset, (self.rows, self.row_bytes))

    def floats(self) -> NDArray[np.float32]:
        return np.array(gguf.dequantize(self.raw(), gguf.GGMLQuantizationType[self.format]))
