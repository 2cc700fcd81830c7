"""Turning q8 rows (kernels/kv.py) into bfloat16, in under two instructions a value.

A byte, read as the bits of a bfloat16, is that integer times 2^-133: a conversion for free. One
multiply-add then scales and centres two values. No bfloat16 scale can make up for all of 2^-133, so
the results are UNIT times too small. For 2^-62 <= scale < 2^59 they are rounded exactly as the
values themselves would be.
"""

import triton
import triton.language as tl

from moeray.kernels import kv
from moeray.kernels.gpu.primitives import halves, multiply_add, narrow, pick_bytes

UNIT = tl.constexpr(2.0**64)
VALUES = tl.constexpr(kv.GROUP_VALUES)
HALVES = tl.constexpr(kv.GROUP.itemsize // 2)  # a group's 16-bit words, of which the first scales


@triton.jit
def _half(at, inside):
    """Two codes, each plus 128."""
    return tl.load(at, inside, 0).to(tl.uint32) ^ 0x8080


@triton.jit
def _word(at, inside, ALIGNED: tl.constexpr):
    """Four codes, each plus 128."""
    if ALIGNED:
        return tl.load(at.to(tl.pointer_type(tl.uint32)), inside, 0) ^ 0x80808080
    else:
        return _half(at, inside) | (_half(at + 1, inside) << 16)


@triton.jit
def _pair(codes, INDEX: tl.constexpr):
    """The first or second two codes, in half of a word each."""
    none = tl.zeros_like(codes)
    return pick_bytes(codes, none, none + (0x4140 + 0x0202 * INDEX))


@triton.jit
def _bfloat16(VALUE: tl.constexpr):
    return narrow(tl.full((), VALUE, tl.float32), tl.bfloat16)


@triton.jit
def read(rows, seen, first, DIMS: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr):
    """As `cached.read`. A thread takes eight values from each of two neighbouring groups.

    If the left group is ALIGNED to 32 bits, its codes are not, and those of the right one are.
    """
    thread = tl.arange(0, TILE // 16)[None, :]
    group = thread // 4 * 2
    left, right = group < DIMS // VALUES, group + 1 < DIMS // VALUES
    at = rows[:, None].to(tl.pointer_type(tl.uint16)) + (first // VALUES + group) * HALVES
    scale = tl.join(
        tl.load(at, seen[:, None] & left, 0), tl.load(at + HALVES, seen[:, None] & right, 0)
    )
    scale, none = scale.to(tl.bfloat16, bitcast=True)[:, :, :, None, None, None], _bfloat16(-0.0)
    step = multiply_add(scale, _bfloat16(2.0**133 / UNIT), none)
    lowest = multiply_add(scale, _bfloat16(-128 / UNIT), none)

    at += 1 + thread % 4 * 4
    a, b, c = _half(at, left), _word(at + 1, left, ALIGNED), _half(at + 3, left)
    d, e = _word(at + HALVES, right, ALIGNED), _word(at + HALVES + 2, right, ALIGNED)
    p0, p1 = tl.join(_pair(a, 0), _pair(d, 0)), tl.join(_pair(b, 0), _pair(d, 1))
    p2, p3 = tl.join(_pair(b, 1), _pair(e, 0)), tl.join(_pair(c, 0), _pair(e, 1))
    values = multiply_add(halves(tl.join(tl.join(p0, p2), tl.join(p1, p3))), step, lowest)
    values = tl.reshape(values, (rows.shape[0], TILE // (2 * VALUES), 4, 2, 8))
    return tl.reshape(tl.permute(values, (0, 1, 3, 2, 4)), (rows.shape[0], TILE))
