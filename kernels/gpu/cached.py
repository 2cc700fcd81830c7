"""Reading and writing the KV cache's rows (kernels/kv.py). A cache of bytes holds q8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels import kv
from moeray.kernels.gpu.primitives import narrow

GROUP_VALUES = tl.constexpr(kv.GROUP_VALUES)
GROUP_BYTES = tl.constexpr(kv.GROUP.itemsize)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction


def row_values(cache: Tensor) -> int:
    width = cache.shape[2]
    return width // kv.GROUP.itemsize * kv.GROUP_VALUES if cache.dtype == torch.uint8 else width


def tile_of(dims: int) -> int:
    return triton.next_power_of_2(max(dims, kv.GROUP_VALUES))


@triton.jit
def find(cache, pages, position, seen, ROW: tl.constexpr, PAGE: tl.constexpr):
    """The rows of a sequence's positions. PAGE is how many rows a page has."""
    page = tl.load(pages + position // PAGE, seen, 0).to(tl.int64)
    return cache + (page * PAGE + position % PAGE) * ROW


@triton.jit
def read(rows, seen, first, DIMS: tl.constexpr, TILE: tl.constexpr):
    """Bfloat16 [rows, TILE]: DIMS values from `first` on, then zeros."""
    if rows.dtype.element_ty == tl.bfloat16:
        dim = tl.arange(0, TILE)[None, :]
        return tl.load(rows[:, None] + first + dim, seen[:, None] & (dim < DIMS), 0.0)
    else:
        group = tl.arange(0, TILE // GROUP_VALUES)[None, :, None]
        inside = seen[:, None, None] & (group < DIMS // GROUP_VALUES)
        at = rows[:, None, None] + (first // GROUP_VALUES + group) * GROUP_BYTES
        scale = tl.load(at.to(tl.pointer_type(tl.bfloat16)), inside, 0.0).to(tl.float32)
        at = at.to(tl.pointer_type(tl.int16)) + 1 + tl.arange(0, GROUP_VALUES // 2)[None, None, :]
        pairs = tl.load(at, inside, 0).to(tl.int32)
        even, odd = ((pairs << 24) >> 24).to(tl.float32), (pairs >> 8).to(tl.float32)
        values = tl.join(narrow(even * scale, tl.bfloat16), narrow(odd * scale, tl.bfloat16))
        return tl.reshape(values, (rows.shape[0], TILE))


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
