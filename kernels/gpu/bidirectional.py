"""Attention in which every query sees every key, as among an image's patches."""

import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.gpu.softmax import accumulate

QUERIES, KEYS = 64, 64  # that a program takes at a time


@triton.jit(do_not_specialize=["tokens", "length"])
def _attend_all(
    queries, queries_token, tokens, cache, length, scale, out, out_token,
    HEADS: tl.constexpr, DIMS: tl.constexpr,
    TILE_DIMS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (query tiles, heads)."""
    token = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    dim = tl.arange(0, TILE_DIMS)[None, :]
    own, inside = tl.program_id(1) * DIMS + dim, (token < tokens) & (dim < DIMS)
    query = narrow(tl.load(queries + token * queries_token + own, inside, 0.0), tl.bfloat16)
    peak, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, TILE_DIMS), tl.float32)
    for first in range(0, length, KEYS):
        key = first + tl.arange(0, KEYS)
        rows = cache + key.to(tl.int64)[:, None] * (2 * HEADS * DIMS) + own
        written = (key < length)[:, None] & (dim < DIMS)
        keys, values = tl.load(rows, written, 0.0), tl.load(rows + HEADS * DIMS, written, 0.0)
        scores = dot(query, tl.trans(keys), tl.zeros((QUERIES, KEYS), tl.float32)) * scale
        scores = tl.where((key < length)[None, :], scores, float("-inf"))
        peak, mass, total = accumulate(scores, values, peak, mass, total)
    tl.store(out + token * out_token + own, total / mass[:, None], inside)


def attend_all(queries: Tensor, cache: Tensor, length: int, scale: float, out: Tensor) -> None:
    tokens, heads, dims = queries.shape
    _attend_all[triton.cdiv(tokens, QUERIES), heads](
        queries, queries.stride(0), tokens, cache, length, float(scale), out, out.stride(0),
        heads, dims, triton.next_power_of_2(dims), QUERIES, KEYS, num_stages=2,
    )  # fmt: skip
