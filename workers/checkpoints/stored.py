"""A tensor as it lies in a checkpoint file."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# Formats whose scales are a tensor of their own: the rows and columns that share one.
SCALE_TILES = {"INT4": (1, 32), "FP8": (128, 128)}
# By format: the columns in a block, and its bytes in the file.
_BLOCKS = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_BLOCKS |= {"INT4": (32, 16), "FP8": (128, 128), "F8_E4M3": (1, 1)}


def _byte_values() -> dict[str, NDArray[np.float32]]:
    """The values that each byte holds, before scaling."""
    byte = np.arange(256)[:, None]
    exponent, fraction = byte >> 3 & 15, byte & 7
    size = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    e4m3 = np.where(byte & 127 == 127, np.nan, np.where(byte < 128, size, -size))
    nibbles = np.hstack([byte & 15, byte >> 4]) - 8
    return {"FP8": e4m3.astype(np.float32), "INT4": nibbles.astype(np.float32)}


_BYTE_VALUES = _byte_values()


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A row-major matrix. A vector is one row."""

    path: Path
    offset: int
    format: str  # GGUF's name for the type (BF16, Q4_K...), INT4 or FP8
    rows: int
    columns: int
    scales: "StoredTensor | None" = None  # of the whole matrix, for the formats in SCALE_TILES
    first_row: int = 0  # within the whole matrix

    @property
    def row_bytes(self) -> int:
        """Without separate scales."""
        width, size = _BLOCKS[self.format]
        return self.columns // width * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def row_range(self, start: int, stop: int) -> "StoredTensor":
        offset = self.offset + start * self.row_bytes
        return replace(self, offset=offset, rows=stop - start, first_row=self.first_row + start)

    def value_range(self, start: int, stop: int) -> "StoredTensor":
        """Of a vector of floats."""
        before = replace(self, columns=start)
        return replace(self, offset=self.offset + before.nbytes, columns=stop - start)

    def raw(self) -> NDArray[np.uint8]:
        """Each row as a run of blocks. A separate scale is copied to the front of its block."""
        if self.scales is None:
            return self._mapped()
        blocks = self.rows, self.scales.columns, -1
        parts = self.scales.raw()[self._scale_rows()], self._mapped()
        return np.concatenate([part.reshape(blocks) for part in parts], 2).reshape(self.rows, -1)

    def floats(self) -> NDArray[np.float32]:
        if self.scales is None:
            return np.array(gguf.dequantize(self.raw(), gguf.GGMLQuantizationType[self.format]))
        values = _BYTE_VALUES[self.format][self._mapped()]
        blocks = values.reshape(self.rows, self.scales.columns, -1)
        return (blocks * self.scales.floats()[self._scale_rows(), :, None]).reshape(self.rows, -1)

    def _mapped(self) -> NDArray[np.uint8]:
        """Mapped for as long as the array lives."""
        return np.memmap(self.path, np.uint8, "r", self.offset, (self.rows, self.row_bytes))

    def _scale_rows(self) -> NDArray[np.intp]:
        return (self.first_row + np.arange(self.rows)) // SCALE_TILES[self.format][0]
