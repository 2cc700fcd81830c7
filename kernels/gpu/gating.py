"""Gates."""

import triton
import triton.language as tl


@triton.jit
def softplus(x):
    middle = tl.log(1 + tl.exp(tl.minimum(x, 20.0)))
    return tl.where(x > 20, x, tl.where(x < -10, tl.exp(tl.minimum(x, 0.0)), middle))


@triton.jit
def gate(
    gates, gates_token, x, x_token, DIMS: tl.constexpr, SILU: tl.constexpr, TILE: tl.constexpr
):
    """The grid is (tokens, tiles)."""
    token, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    logit = tl.load(gates + token * gates_token + dim, dim < DIMS, 0.0)
    value = tl.load(x + token * x_token + dim, dim < DIMS, 0.0) * tl.sigmoid(logit)
    tl.store(x + token * x_token + dim, value * logit if SILU else value, dim < DIMS)


@triton.jit
def gelu(x, x_token, DIMS: tl.constexpr, EXACT: tl.constexpr, TILE: tl.constexpr):
    """The grid is (tokens, tiles)."""
    token, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    value = tl.load(x + token * x_token + dim, dim < DIMS, 0.0)
    if EXACT:
        share = (1 + tl.erf(value * 0.70710678)) / 2
    else:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        share = tl.sigmoid(value * (1.5957691 + 0.071354816 * value * value))
    tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
    tl.store(x + token * x_token + dim, value * share, dim < DIMS)


@triton.jit
def gate_by_match(
    keys, keys_token, queries, queries_token, value, value_token, out, out_token,
    DIMS: tl.constexpr, ROOT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, streams). Without ROOT, the gate is that of the plain dot product."""
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    own, inside = tl.program_id(1) * DIMS + dim, dim < DIMS
    key = tl.load(keys + token * keys_token + own, inside, 0.0)
    match = tl.sum(key * tl.load(queries + token * queries_token + own, inside, 0.0))
    if ROOT:
        size = tl.sqrt(tl.abs(match) * DIMS**-0.5)
        match = tl.where(match < 0, -size, size)
    gated = tl.load(value + token * value_token + dim, inside, 0.0) * tl.sigmoid(match)
    tl.store(out + token * out_token + own, gated, inside)
