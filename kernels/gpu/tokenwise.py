"""The small kernels. Each program handles one token."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, x_token, weight, eps, out, out_token, DIMS: tl.constexpr, TILE: tl.constexpr):
    """The grid is (tokens, runs of DIMS values)."""
    token, first, dim = tl.program_id(0), tl.program_id(1) * DIMS, tl.arange(0, TILE)
    values = tl.load(x + token * x_token + first + dim, dim < DIMS, 0.0)
    gains = tl.load(weight + dim, dim < DIMS)
    scale = tl.rsqrt(tl.sum(values * values) / DIMS + eps)
    tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
    tl.store(out + token * out_token + first + dim, values * scale * gains, dim < DIMS)


@triton.jit
def layer_norm(
    x, x_token, weight, bias, eps, out, out_token, DIMS: tl.constexpr, TILE: tl.constexpr
):
    token, dim = tl.program_id(0), tl.arange(0, TILE)
    values = tl.load(x + token * x_token + dim, dim < DIMS, 0.0)
    values = tl.where(dim < DIMS, values - tl.sum(values) / DIMS, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / DIMS + eps) * tl.load(weight + dim, dim < DIMS)
    tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
    tl.store(out + token * out_token + dim, values + tl.load(bias + dim, dim < DIMS), dim < DIMS)


@triton.jit
def rotate(
    x, x_token, x_head, cos_sin, cos_sin_token,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, head tiles)."""
    token, pair = tl.program_id(0), tl.arange(0, TILE_PAIRS)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    inside = (head < HEADS) & (pair < PAIRS)
    cos = tl.load(cos_sin + token * cos_sin_token + pair, pair < PAIRS)
    sin = tl.load(cos_sin + token * cos_sin_token + PAIRS + pair, pair < PAIRS)
    first = x + token * x_token + head * x_head + pair * (2 if ADJACENT else 1)
    second = first + (1 if ADJACENT else PAIRS)
    a, b = tl.load(first, inside), tl.load(second, inside)
    tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
    tl.store(first, a * cos - b * sin, inside)
    tl.store(second, b * cos + a * sin, inside)
