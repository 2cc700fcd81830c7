"""A tensor as it lies in a checkpoint file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import TYPES, pack, unpack
from moeray.workers.spec import Precision

Read: TypeAlias = Callable[[Path, int, int], NDArray[np.uint8]]  # from an offset, that many bytes
_T = TypeVar("_T", bound=np.generic)
EXPONENT_TYPES = "F8_E8M0", "U8"  # as scales, a byte e stands for 2 ** (e - 127)
INTEGER_TYPES = {"I32": np.int32, "I64": np.int64}
TOKEN_ROUTES = "tid2eid"  # ends the names of the only tensors that hold integers
# By format: the columns in a block, and its bytes in the file.
_BLOCKS = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_BLOCKS |= dict.fromkeys(("F8_E4M3", *EXPONENT_TYPES), (1, 1))
# The same for codes whose scales are kept apart. GGUF's NVFP4 lacks only the matrix's scale.
_CODE_BLOCKS = {"FP8": (128, 128), "INT4": (32, 16), "MXFP4": (32, 16), "NVFP4": (16, 8)}
NVFP4_BLOCKS = "NVFP4 in blocks"
_CODE_BLOCKS[NVFP4_BLOCKS] = _BLOCKS["NVFP4"]
_COMPARED_ROWS = 1024  # at a time
_CONVERSIONS: dict[str, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    "plus one": lambda values: values + 1,
    "minus exp": lambda values: -np.exp(values),
    "reciprocal": np.reciprocal,
}


def _byte_values() -> dict[str, NDArray[np.float32]]:
    """The values that each byte of codes holds, before scaling."""
    byte = np.arange(256)[:, None]
    exponent, fraction = byte >> 3 & 15, byte & 7
    size = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    nibbles, e2m1 = np.hstack([byte & 15, byte >> 4]), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = {
        "FP8": np.where(byte & 127 == 127, np.nan, np.where(byte < 128, size, -size)),
        "INT4": nibbles - 8,
        **dict.fromkeys(("MXFP4", "NVFP4"), np.hstack([e2m1, -e2m1])[nibbles]),
    }
    return {format: table.astype(np.float32) for format, table in values.items()}


_BYTE_VALUES = _byte_values()


@dataclass(frozen=True, slots=True)
class Scales:
    """One for each tile of a whole matrix. The last tiles may be cut short."""

    values: "StoredTensor | None"  # a GGUF leaves out scales of 1
    codes: str  # the format of what they scale
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A row-major matrix. A vector is one row."""

    path: Path
    offset: int
    format: str  # of `raw`: GGUF's name for the type (BF16, Q4_K...), INT4 or FP8
    rows: int
    columns: int
    scales: Scales | None = None
    factor: "StoredTensor | None" = (
        None  # one scale for all of an n-gram table, or of NVFP4's scales
    )
    first_row: int = 0  # within the whole matrix
    precision: Precision = "any"
    # Of a vector or a factor: what GGUF's converter would have done to it.
    conversion: Literal["plus one", "minus exp", "reciprocal"] | None = None
    # In bytes, where rows or values do not lie side by side.
    row_step: int = 0
    column_step: int = 0
    read: Read | None = None  # in place of mapping the file

    @property
    def row_bytes(self) -> int:
        """In the file, without separate scales."""
        if self.scales:
            width, size = _CODE_BLOCKS[self.scales.codes]
            return self.columns * size // width
        if self.format not in _BLOCKS:
            return TYPES[self.format].row_bytes(self.columns)
        width, size = _BLOCKS[self.format]
        return self.columns // width * size

    @property
    def splits_interleaved_rows(self) -> bool:
        together = TYPES[self.format].interleaved_rows if self.format in TYPES else 1
        return bool(self.first_row % together or self.rows % together)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def extent(self) -> int:
        """From its first byte to its last."""
        row = self.row_bytes
        if self.column_step:
            row = (self.columns - 1) * self.column_step + row // self.columns
        return self.rows and (self.rows - 1) * self._row_step + row

    @property
    def _row_step(self) -> int:
        return self.row_step or self.row_bytes

    def alternate_rows(self, first: int) -> "StoredTensor":
        """Before any `scales` are joined to it."""
        offset = self.offset + first * self._row_step
        return replace(self, offset=offset, rows=self.rows // 2, row_step=2 * self._row_step)

    def transposed(self) -> "StoredTensor":
        """Of floats that lie side by side in each row."""
        turned = replace(self, rows=self.columns, columns=self.rows, column_step=self._row_step)
        return replace(turned, row_step=_BLOCKS[self.format][1])

    def row_range(self, start: int, stop: int) -> "StoredTensor":
        offset = self.offset + start * self._row_step
        return replace(self, offset=offset, rows=stop - start, first_row=self.first_row + start)

    def read_by(self, read: Read) -> "StoredTensor":
        own = self.scales
        scales = own and replace(own, values=own.values and own.values.read_by(read))
        factor = self.factor and self.factor.read_by(read)
        return replace(self, read=read, scales=scales, factor=factor)

    def value_range(self, start: int, stop: int) -> "StoredTensor":
        """Of a vector of floats."""
        before = replace(self, columns=start)
        return replace(self, offset=self.offset + before.nbytes, columns=stop - start)

    def raw(self) -> NDArray[np.uint8]:
        """As `pack` takes it. A separate scale is copied to the front of its block."""
        if self.scales is None:
            return self._mapped()
        if self.format == "F32":
            return self.floats().view(np.uint8)
        if self.format == "BF16":  # exactly, since the scales are powers of two
            return (self.floats().view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        block, tiles = TYPES[self.format].block, self._tiles()
        codes = self._mapped().reshape(self.rows, self.columns // block, -1)
        if tiles and self.scales.codes == "NVFP4":
            return self._nvfp4_blocks(codes, tiles)
        if tiles and self.format in ("INT4", "MXFP4"):
            scales = tiles.raw().reshape(tiles.rows, tiles.columns, -1)
        else:
            scales = self._tile_values()[..., None].view(np.uint8)
        codes = _in_gguf_order(codes) if self.format == "MXFP4" else codes
        return _joined(self._spread(scales, block), codes).reshape(self.rows, -1)

    def floats(self) -> NDArray[np.float32]:
        if self.scales:
            if self.scales.codes == NVFP4_BLOCKS:
                values = gguf.dequantize(self._mapped(), gguf.GGMLQuantizationType.NVFP4)
            else:
                values = _BYTE_VALUES[self.scales.codes][self._mapped()].reshape(self.rows, -1)
            return values * self._spread(self._tile_values(), 1)
        if self.format in INTEGER_TYPES:
            return self._mapped().view(INTEGER_TYPES[self.format]).astype(np.float32)
        values = self.decode(self.raw())
        return _CONVERSIONS[self.conversion](values) if self.conversion else values

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Any of its rows, from their bytes in the file, if it has no `scales`."""
        if self.format in EXPONENT_TYPES:
            return np.ldexp(np.float32(1), np.array(rows, np.int32) - 127)
        if self.format == "F8_E4M3":
            values = _BYTE_VALUES["FP8"][rows].reshape(len(rows), -1)
        elif self.format in _BLOCKS:
            values = np.array(gguf.dequantize(rows, gguf.GGMLQuantizationType[self.format]))
        else:
            values = unpack(pack(self.format, rows, self.columns))
        return values * self.factor.floats() if self.factor else values

    def repeats(self, other: "StoredTensor") -> bool:
        """Whether it is a copy of another of its shape. It reads up to the first difference."""
        if self.format != other.format or self.scales or other.scales:
            return False
        mine, theirs = self._mapped(), other._mapped()
        spans = (slice(row, row + _COMPARED_ROWS) for row in range(0, self.rows, _COMPARED_ROWS))
        return all(np.array_equal(mine[span], theirs[span]) for span in spans)

    def _mapped(self) -> NDArray[np.uint8]:
        """Mapped for as long as the array lives."""
        data = (self.read or _map)(self.path, self.offset, self.extent)
        if not self.column_step:
            return np.ndarray((self.rows, self.row_bytes), np.uint8, data, 0, (self._row_step, 1))
        item, steps = f"u{self.row_bytes // self.columns}", (self._row_step, self.column_step)
        return np.ndarray((self.rows, self.columns), item, data, 0, steps).copy().view(np.uint8)

    def _tiles(self) -> "StoredTensor | None":
        """The scales of these rows."""
        assert self.scales
        values, height = self.scales.values, self.scales.height
        stop = -(-(self.first_row + self.rows) // height)
        return values and values.row_range(self.first_row // height, stop)

    def _tile_values(self) -> NDArray[np.float32]:
        return tiles.floats() if (tiles := self._tiles()) else np.ones((1, 1), np.float32)

    def _nvfp4_blocks(self, codes: NDArray[np.uint8], tiles: "StoredTensor") -> NDArray[np.uint8]:
        assert tiles.factor
        ordered = _in_gguf_order(codes.reshape(self.rows, -1, 8)).reshape(self.rows, -1, 32)
        blocks = _joined(tiles.raw().reshape(self.rows, -1, 4), ordered).reshape(
            *codes.shape[:2], -1
        )
        factors = np.full((*codes.shape[:2], 1), tiles.factor.floats()).view(np.uint8)
        return _joined(factors, blocks).reshape(self.rows, -1)

    def _spread(self, by_tile: NDArray[_T], step: int) -> NDArray[_T]:
        """From one for each of `_tiles`, to one for each `step` columns of these rows."""
        assert self.scales
        if self.scales.width > step:
            by_tile = by_tile.repeat(self.scales.width // step, axis=1)[:, : self.columns // step]
        height = self.scales.height
        return by_tile[(self.first_row % height + np.arange(self.rows)) // height]


def _map(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, "r", offset, size)


def _joined(*parts: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """As `np.concatenate` on the last axis, which is slow when that is a few bytes long."""
    return np.asarray(np.rec.fromarrays([p.view(f"V{p.shape[-1]}") for p in parts])).view(np.uint8)


def _in_gguf_order(blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte of safetensors holds neighbours. One of GGUF holds values half a block apart."""
    half = f"u{blocks.shape[-1] // 2}"
    first, second = np.moveaxis(blocks.view(half), 2, 0)[..., None]
    low = np.iinfo(half).max // np.array(17, half)  # 0x0F in each byte
    out = np.empty_like(blocks, subok=False)
    out[..., 0::2] = (first & low | (second & low) << 4).view(np.uint8)
    out[..., 1::2] = (first >> 4 & low | second & ~low).view(np.uint8)
    return out
