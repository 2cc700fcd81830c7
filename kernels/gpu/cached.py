"""Reading and writing the KV cache's rows (kernels/kv.py). A cache of bytes holds q8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels import kv
from moeray.kernels.gpu import q8
from moeray.kernels.gpu.primitives import narrow

GROUP_VALUES = tl.constexpr(kv.GROUP_VALUES)
GROUP_BYTES = tl.constexpr(kv.GROUP.itemsize)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction


def row_values(cache: Tensor) -> int:
    width = cache.shape[2]
    return width // kv.GROUP.itemsize * kv.GROUP_VALUES if cache.dtype == torch.uint8 else width


def tile_of(dims: int) -> int:
    return triton.next_power_of_2(max(dims, 2 * kv.GROUP_VALUES))


def aligned(cache: Tensor, step: int = 0) -> bool:
    """Whether every `step`-th value of every row begins a q8 group that begins a 32-bit word."""
    return not (cache.data_ptr() % 4 or cache.stride(1) % 4 or step % (2 * kv.GROUP_VALUES))


@triton.jit
def find(cache, pages, position, seen, ROW: tl.constexpr, PAGE: tl.constexpr):
    """The rows of a sequence's positions. PAGE is how many rows a page has."""
    page = tl.load(pages + position // PAGE, seen, 0).to(tl.int64)
    return cache + (page * PAGE + position % PAGE) * ROW


@triton.jit
def find_run(cache, pages, first, COUNT: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr):
    """`find` for COUNT positions on one page: one address to work out, and not one for each."""
    return find(cache, pages, first, True, ROW, PAGE) + tl.arange(0, COUNT).to(tl.int64) * ROW


@triton.jit
def unit(cache):
    """What `read`'s numbers must be multiplied by. That is cheaper after a product than before."""
    return q8.UNIT if cache.dtype.element_ty == tl.uint8 else 1.0


@triton.jit
def read(rows, seen, first, DIMS: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr):
    """Bfloat16 [rows, TILE], in `unit`s: DIMS values from `first` on, then zeros.

    Rows that are not `seen` give zeros too, but must lie in the cache.
    """
    if rows.dtype.element_ty == tl.uint8:
        return q8.read(rows, seen, first, DIMS, TILE, ALIGNED)
    else:
        dim = tl.arange(0, TILE)[None, :]
        values = tl.load(rows[:, None] + first + dim, seen[:, None] & (dim < DIMS), 0.0)
        return narrow(values, tl.bfloat16)


@triton.jit
def store(
    x, x_token, positions, owners, page_table, table_row, cache,
    DIMS: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens,). It rounds as the CPU does."""
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if (position + 1) % (PAGE // ROWS):
        return
    group, member = tl.arange(0, TILE // GROUP_VALUES)[:, None], tl.arange(0, GROUP_VALUES)[None, :]
    dim = group * GROUP_VALUES + member
    pages = page_table + tl.load(owners + token) * table_row
    row = find(cache, pages, position // (PAGE // ROWS), True, ROW, ROWS)
    values = tl.load(x + token * x_token + dim, dim < DIMS, 0.0)
    if cache.dtype.element_ty == tl.bfloat16:
        tl.store(row + dim, narrow(values, tl.bfloat16), dim < DIMS)
    else:
        # As integers, sizes order as they do as floats, and a NaN wins, so it reaches the scale.
        largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
        stored = narrow(tl.div_rn(largest.to(tl.float32, bitcast=True), 127.0), tl.bfloat16)
        scale = stored.to(tl.float32)
        usable = (scale >= 2.0**-126) & (scale < float("inf"))
        codes = tl.div_rn(tl.where(usable, values, 0.0), tl.where(usable, scale, 1.0)) + ROUNDER
        row += group * GROUP_BYTES
        tl.store(row.to(tl.pointer_type(tl.bfloat16)), stored, group < DIMS // GROUP_VALUES)
        tl.store(row + 2 + member, codes.to(tl.int32, bitcast=True).to(tl.uint8), dim < DIMS)
