"""Weights in the packed form that every kernel reads. csrc/core/layouts.h describes the bytes."""

import functools
import mmap
import os
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native

PANEL_ROWS = 32
SLAB_BYTES = 256 << 20


@dataclass(frozen=True)
class Layout:
    kind: str
    low_bits: int
    high_bits: int
    entries: str
    index_bits: int
    entry_columns: int
    group: int
    block: int
    zero: int
    has_min: bool
    subs: str
    sub_table: tuple[int, ...]
    table: tuple[int, ...]
    shift: int
    d_kind: str
    divisor: int
    block_bytes: int  # of a panel's block
    indices_at: int
    subs_at: int
    shifts_at: int
    d_at: int

    @property
    def decodes_slowly(self) -> bool:
        return self.entries in ("codebook", "trellis")


@dataclass(frozen=True)
class StoredType:
    """How a checkpoint holds weights. csrc/weights/types.h explains the fields."""

    gguf_id: int
    format: str
    block_bytes: int
    row_scale_bytes: int
    interleaved_rows: int

    @property
    def block(self) -> int:
        return FORMATS[self.format].block

    def row_bytes(self, columns: int) -> int:
        return self.row_scale_bytes + columns // self.block * self.block_bytes


FORMATS = {name: Layout(**fields) for name, fields in _native.FORMATS.items()}
TYPES = {name: StoredType(**fields) for name, fields in _native.TYPES.items()}


@dataclass(frozen=True)
class Matrix:
    format: str
    rows: int
    columns: int
    panels: NDArray[np.uint8]  # [ceil(rows / PANEL_ROWS), bytes]; the rows added are zero


class Packing(NamedTuple):
    """The work of a `pack`."""

    type: str
    raw: NDArray[np.uint8]
    first_column: int
    matrix: Matrix


def _panels_shape(format: str, rows: int, columns: int) -> tuple[int, int]:
    layout = FORMATS[format]
    return -(-rows // PANEL_ROWS), columns // layout.block * layout.block_bytes


def packed_bytes(format: str, rows: int, columns: int) -> int:
    panels, panel_bytes = _panels_shape(format, rows, columns)
    return panels * panel_bytes


def allocate(size: int, huge_pages: bool = True) -> NDArray[np.uint8]:
    """Zeroed private memory, aligned to a page. It costs nothing until it is written."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


class Arena:
    """Memory for matrices that stay. With a mapping each, small ones would get no huge pages."""

    def __init__(self) -> None:
        self._free = allocate(0)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            self._free = allocate(max(size, SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % mmap.PAGESIZE :]
        return taken


def blank_matrix(
    format: str, rows: int, columns: int, memory: NDArray[np.uint8] | None = None
) -> Matrix:
    if memory is None:
        memory = allocate(packed_bytes(format, rows, columns))
    return Matrix(format, rows, columns, memory.reshape(_panels_shape(format, rows, columns)))


def pack(
    type: str,
    raw: NDArray[np.uint8],
    columns: int,
    threads: "_native.Device | None" = None,
    *,
    first_column: int = 0,
    to: str | None = None,
    memory: NDArray[np.uint8] | None = None,
) -> Matrix:
    """Repack stored rows, [rows, bytes], without loss; or round floats `to` a smaller format.

    An INT4 block is a bfloat16 scale and 32 nibbles, lowest first. An FP8 block is a float32
    scale and 128 values, and an NVFP4 block such a scale and two of GGUF's blocks. The other
    types are GGUF's. The rows are whole, though only some columns are taken.
    """
    matrix = blank_matrix(to or TYPES[type].format, len(raw), columns, memory)
    pack_all([Packing(type, raw, first_column, matrix)], threads)
    return matrix


def pack_all(packings: list[Packing], threads: "_native.Device | None") -> None:
    """As one job, since a small matrix has too few panels to keep the threads busy."""
    for packing in packings:
        install_codebook(packing.matrix.format)
    _native.pack(threads, packings)


def unpack(matrix: Matrix) -> NDArray[np.float32]:
    out = np.empty((matrix.rows, matrix.columns), np.float32)
    _native.unpack(matrix, out)
    return out


@functools.cache
def install_codebook(format: str) -> None:
    if FORMATS[format].entries == "codebook":
        _native.set_codebook(format, codebook(format))


def codebook(format: str) -> NDArray[np.uint32]:
    """`gguf`'s grid, with each value replaced by its code in the format's table."""
    layout = FORMATS[format]
    quant = getattr(gguf.quants, format)
    quant.init_grid()
    values = quant.grid.reshape(-1, layout.entry_columns)
    if format.startswith("IQ1"):  # in eighths, shifted up and then down
        values = np.concatenate([8 * values + 1, 8 * values - 1])
    codes = np.argmax(values[..., None] + layout.zero == np.array(layout.table[:8]), axis=-1)
    columns = np.arange(layout.entry_columns)
    entries = (codes << (columns % 4 * 8 + columns // 4 * 4)).sum(axis=1)
    return entries.astype(np.uint32)
