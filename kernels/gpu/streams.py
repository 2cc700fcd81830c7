"""Residual streams, side by side in a token's row. kernels/ops.py has the equations."""

import triton
import triton.language as tl


@triton.jit
def _logits(products, scales, biases, inverse, at, inside, PARTS: tl.constexpr, PART: tl.constexpr):
    total = tl.zeros(at.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(products + part * PART + at, inside, 0.0)
    return total * inverse * tl.load(scales + at, inside, 0.0) + tl.load(biases + at, inside, 0.0)


@triton.jit
def _sinkhorn(logits, inside, eps, ROUNDS: tl.constexpr):
    logits = tl.where(inside, logits, -1e30)
    mix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    mix = tl.where(inside, mix / tl.sum(mix, 1, keep_dims=True) + eps, 0.0)
    for turn in range(ROUNDS):
        if turn > 0:
            mix = tl.where(inside, mix / (tl.sum(mix, 1, keep_dims=True) + eps), 0.0)
        mix = tl.where(inside, mix / (tl.sum(mix, 0, keep_dims=True) + eps), 0.0)
    return mix


@triton.jit
def weigh_streams(
    streams, streams_token, products, products_token, scales, biases, eps, norm_eps, out, out_token,
    COUNT: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr, PART: tl.constexpr,
    MIXES: tl.constexpr, ROUNDS: tl.constexpr, TILE_COUNT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens,). PART is the stride of the products' parts."""
    token, squares = tl.program_id(0).to(tl.int64), tl.zeros((TILE,), tl.float32)
    for first in range(0, COUNT * DIMS, TILE):
        dim = first + tl.arange(0, TILE)
        values = tl.load(streams + token * streams_token + dim, dim < COUNT * DIMS, 0.0)
        squares += values * values
    inverse = tl.rsqrt(tl.sum(squares) / (COUNT * DIMS) + norm_eps)
    products += token * products_token
    out += token * out_token

    at = tl.arange(0, 2 * TILE_COUNT)
    gates = at < (2 * COUNT if MIXES else COUNT)
    logits = _logits(products, scales, biases, inverse, at, gates, PARTS, PART)
    tl.store(out + at, tl.where(at < COUNT, tl.sigmoid(logits) + eps, logits), gates)
    if MIXES:
        row, column = tl.arange(0, TILE_COUNT)[:, None], tl.arange(0, TILE_COUNT)[None, :]
        cell, inside = (2 + row) * COUNT + column, (row < COUNT) & (column < COUNT)
        mix = _logits(products, scales, biases, inverse, cell, inside, PARTS, PART)
        tl.store(out + cell, _sinkhorn(mix, inside, eps, ROUNDS), inside)


@triton.jit
def read_streams(
    streams, streams_token, reads, reads_token, mixes, mixes_token, out, out_token,
    COUNT: tl.constexpr, DIMS: tl.constexpr, TILE_COUNT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, tiles)."""
    token, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    stream = tl.arange(0, TILE_COUNT)[:, None]
    streams += token * streams_token + dim
    values = tl.load(streams[None, :] + stream * DIMS, (stream < COUNT) & (dim < DIMS), 0.0)
    shares = tl.load(reads + token * reads_token + stream, stream < COUNT, 0.0)
    tl.store(out + token * out_token + dim, tl.sum(values * shares, 0), dim < DIMS)
    if mixes is not None:
        tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
        for to in tl.static_range(COUNT):
            shares = tl.load(mixes + token * mixes_token + stream * COUNT + to, stream < COUNT, 0.0)
            tl.store(streams + to * DIMS, tl.sum(values * shares, 0), dim < DIMS)


@triton.jit
def add_to_streams(
    x, x_token, gates, gates_token, streams, streams_token, DIMS: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """The grid is (tokens, streams)."""
    token, stream, dim = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    share = 2 * tl.sigmoid(tl.load(gates + token * gates_token + stream))
    streams += token * streams_token + stream * DIMS + dim
    more = tl.load(x + token * x_token + dim, dim < DIMS)
    tl.store(streams, tl.load(streams, dim < DIMS) + share * more, dim < DIMS)
