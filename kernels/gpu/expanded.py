"""MLA for a long run of one sequence's tokens: each head gets keys and values of its own.

With DeepSeek-V3's shapes, a query then takes 320 products for each key and not 1,088. The keys are
expanded a chunk at a time, so the scratch memory serves any context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached, panels
from moeray.kernels.gpu.cached import tile_of
from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.gpu.scratch import ALIGNMENT, Scratch
from moeray.kernels.gpu.softmax import accumulate
from moeray.kernels.gpu.stack import LatentStacks, Stack
from moeray.kernels.ops import PAGE_TOKENS

CHUNK_KEYS = 8192  # at most


@triton.jit
def _unpack(
    stack, matrix_bytes, codebook, out, out_matrix, out_row, out_column,
    L: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (panels, columns / 32, matrices)."""
    first, matrix, within = tl.program_id(1) * 32, tl.program_id(2), tl.arange(0, 32)
    row = tl.program_id(0) * 32 + within
    panel = stack + matrix * matrix_bytes + row // 32 * (COLUMNS // L.block * L.block_bytes)
    out += matrix * out_matrix + row[:, None] * out_row + (first + within)[None, :] * out_column
    tl.store(out, narrow(panels.weights(panel, within, first, codebook, L, 32), tl.bfloat16))


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["pages"])
def _gather(
    cache, pages, first, count, out,
    DIMS: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
    ALIGNED: tl.constexpr,
):  # fmt: skip
    """Cached rows as bfloat16. The grid is (count / 4,)."""
    key, dim = tl.program_id(0) * 4 + tl.arange(0, 4), tl.arange(0, TILE)[None, :]
    seen = key < count
    rows = cached.find(cache, pages, first + key, seen, ROW, PAGE)
    values = cached.read(rows, seen, 0, DIMS, TILE, ALIGNED).to(tl.float32) * cached.unit(cache)
    values = narrow(values, tl.bfloat16)
    tl.store(out + key[:, None] * DIMS + dim, values, seen[:, None] & (dim < DIMS))


@triton.jit
def _columns(rows, inside, DIMS: tl.constexpr, TILE: tl.constexpr):
    dim = tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + dim, inside[:, None] & (dim < DIMS), 0.0)


@triton.jit(do_not_specialize=["tokens", "start", "first", "count"])
def _attend_chunk(
    queries, query_token, query_head, out, out_token, out_head, levels, tokens, start,
    latents, expanded, first, count, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr,
    DIMS: tl.constexpr, TILE_NOPE: tl.constexpr, TILE_ROPE: tl.constexpr, TILE_DIMS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Queries from position `start` on meet `count` keys from `first` on.

    `out` holds the result of the earlier keys, and `levels` the logarithm of its softmax's
    denominator. The grid is (token tiles, heads).
    """
    head, token = tl.program_id(1), tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    end = tl.minimum(count, start + (tl.program_id(0) + 1) * TILE_TOKENS - first)
    if end <= 0:
        return
    inside, last = token < tokens, tl.minimum(start + token - first, count - 1)
    out += token * out_token + head * out_head
    levels += token * HEADS + head
    begun = inside & (first > 0)
    total = _columns(out, begun, DIMS, TILE_DIMS)  # first: it borrows the queries' shared memory
    peak, mass = tl.load(levels, begun, -1e30), begun.to(tl.float32)

    queries += token * query_token + head * query_head
    query = narrow(_columns(queries, inside, NOPE, TILE_NOPE), tl.bfloat16)
    rotated = narrow(_columns(queries + NOPE, inside, ROPE, TILE_ROPE), tl.bfloat16)
    for tile in range(0, end, TILE_KEYS):
        key = tile + tl.arange(0, TILE_KEYS)
        rows, seen = expanded + (key * HEADS + head) * (NOPE + DIMS), key < count
        scores = tl.zeros((TILE_TOKENS, TILE_KEYS), tl.float32)
        if ROPE:
            turned = _columns(latents + key * (RANK + ROPE) + RANK, seen, ROPE, TILE_ROPE)
            scores = dot(rotated, tl.trans(turned), scores)
        scores = dot(query, tl.trans(_columns(rows, seen, NOPE, TILE_NOPE)), scores)
        scores = tl.where(key[None, :] <= last[:, None], scores * scale, float("-inf"))
        values = _columns(rows + NOPE, seen, DIMS, TILE_DIMS)
        peak, mass, total = accumulate(scores, values, peak, mass, total)

    mass, dim = tl.maximum(mass, 1.0), tl.arange(0, TILE_DIMS)[None, :]
    tl.debug_barrier()  # several threads read the level that one of them overwrites
    tl.store(out[:, None] + dim, total / mass[:, None], inside[:, None] & (dim < DIMS))
    tl.store(levels, peak + tl.log(mass), inside)


def _unpack_into(stack: Stack, out: Tensor) -> None:
    _unpack[stack.rows // 32, stack.columns // 32, len(out)](
        stack.data, stack.data.stride(0), stack.codebook, out, *out.stride(),
        stack.layout, stack.columns,
    )  # fmt: skip


def attend_expanded(
    scratch: Scratch,
    queries: Tensor,
    up: LatentStacks,
    cache: Tensor,
    pages: Tensor,
    length: int,
    scale: float,
    out: Tensor,
) -> None:
    """The queries are the last of the `length` tokens on `pages`."""
    tokens, heads, dims = out.shape
    rank, nope = up.absorb.rows, up.absorb.columns
    rope, width = queries.shape[2] - nope, heads * (nope + dims)
    room = (scratch.nbytes - 4 * ALIGNMENT) // 2 - width * rank - 2 * tokens * heads
    chunk = min(CHUNK_KEYS, max(room // (rank + rope + width) // PAGE_TOKENS, 1) * PAGE_TOKENS)
    weights, levels, latents, expanded = scratch.take(
        torch.bfloat16,
        (heads, nope + dims, rank),
        (2 * tokens * heads,),
        (chunk, rank + rope),
        (chunk, width),
    )
    _unpack_into(up.absorb, weights[:, :nope].mT)
    _unpack_into(up.value, weights[:, nope:])
    tile_tokens, tile_keys = (128, 64) if max(nope, dims) <= 128 else (64, 32)
    for first in range(0, length, chunk):
        count = min(chunk, length - first)
        _gather[(triton.cdiv(count, 4),)](
            cache, pages, first, count, latents,
            rank + rope, cache.stride(1), PAGE_TOKENS, tile_of(rank + rope), cached.aligned(cache),
        )  # fmt: skip
        torch.mm(latents[:count, :rank], weights.view(width, rank).T, out=expanded[:count])
        _attend_chunk[triton.cdiv(tokens, tile_tokens), heads](
            queries, *queries.stride()[:2], out, *out.stride()[:2], levels.view(torch.float32),
            tokens, length - tokens, latents, expanded, first, count, float(scale),
            heads, rank, nope, rope, dims, tile_of(nope), tile_of(rope), tile_of(dims),
            tile_tokens, tile_keys,
            num_warps=8, num_stages=2,
        )  # fmt: skip
