"""Attention over a sliding window, and in the same softmax over compressed rows."""

import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached, rings, softmax
from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.gpu.softmax import Splits, Tiles
from moeray.kernels.ops import PAGE_TOKENS, Batch, CompressedRows, SlidingWindow


@triton.jit
def _take_in(
    rows, seen, query, kv_head, scale, peak, mass, total,
    DIMS: tl.constexpr, ROW: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """ROW counts a row's values."""
    keys = cached.read(rows, seen, kv_head * DIMS, DIMS, query.shape[1], ALIGNED)
    values = keys
    if ROW > DIMS:
        values = cached.read(rows, seen, ROW // 2 + kv_head * DIMS, DIMS, query.shape[1], ALIGNED)
    scores = dot(query, tl.trans(keys), tl.zeros((query.shape[0], rows.shape[0]), tl.float32))
    scores = tl.where(seen[None, :], scores * scale, float("-inf"))
    return softmax.accumulate(scores, values, peak, mass, total)


@triton.jit
def _attend_window(
    x, x_token, ring, ring_slot, positions, slots, queries, queries_token,
    cache, owners, page_table, table_row, chosen, chosen_token, top,
    sinks, partials, out, out_token, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIMS: tl.constexpr, ROW: tl.constexpr,
    RING: tl.constexpr, WINDOW: tl.constexpr, FIRST: tl.constexpr,
    GROUP: tl.constexpr, CACHED_ROW: tl.constexpr, PAGE_ROWS: tl.constexpr, SPACING: tl.constexpr,
    ALIGNED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
):  # fmt: skip
    """The splits take tiles of keys in turn. Every SPACING-th cached row is a group's."""
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_DIMS)[None, :]
    begin, step = tl.program_id(2) * TILE_KEYS, tl.num_programs(2) * TILE_KEYS
    kv_head, head, real = softmax.own_heads(HEADS, KV_HEADS, TILE_HEADS)
    queries += token * queries_token + head[:, None] * DIMS + dim
    query = narrow(tl.load(queries, dim < DIMS, 0.0), tl.bfloat16)
    peak, mass, total = softmax.begin(sinks, head, TILE_DIMS)

    position = tl.load(positions + token)
    length = tl.minimum(tl.maximum(position + 1 - FIRST, 1), WINDOW)
    for first in range(begin, length, step):
        age = first + tl.arange(0, TILE_KEYS)
        recent, _ = rings.find(x, x_token, ring, ring_slot, positions, slots, age, RING, ROW)
        peak, mass, total = _take_in(
            recent, age < length, query, kv_head, scale, peak, mass, total, DIMS, ROW, ALIGNED
        )

    if cache is not None:
        length = tl.minimum((position + 1) // GROUP, top)
        page_table += tl.load(owners + token) * table_row
        unit = cached.unit(cache)
        total /= unit
        for first in range(begin, length, step):
            key = first + tl.arange(0, TILE_KEYS)
            seen = key < length
            if chosen is not None:
                key = tl.load(chosen + token * chosen_token + key, seen, 0)
            key = (key + 1) * SPACING - 1
            older = cached.find(cache, page_table, key, seen, CACHED_ROW, PAGE_ROWS)
            peak, mass, total = _take_in(
                older, seen, query, kv_head, scale * unit, peak, mass, total, DIMS, ROW, ALIGNED
            )
        total *= unit
    softmax.finish(peak, mass, total, token, head, real, partials, out, out_token, HEADS, DIMS)


def attend_window(
    workspace: Tensor,
    queries: Tensor,
    window: SlidingWindow,
    batch: Batch,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
    compressed: CompressedRows | None,
) -> None:
    """Heads lie side by side. `out` may be `queries`, since no program reads another's heads."""
    (_, heads, dims), row, table = queries.shape, window.rows.shape[1], batch.page_table
    kv_heads, tile_dims = max(row // (2 * dims), 1), cached.tile_of(dims)
    # With heads of 512, these fit in 99 KB of shared memory and spill no registers.
    tiles = Tiles(16, 16, 8) if tile_dims > 128 else Tiles(16, 64, 4)
    cache, chosen, top, grouping = None, None, 0, (0, 0, 0, 0, False)
    if compressed:
        cache, chosen, group = compressed.cache, compressed.chosen, compressed.group
        top = table.shape[1] * PAGE_TOKENS // group if chosen is None else chosen.shape[1]
        _, page_rows, cached_row = cache.shape
        spacing = group * page_rows // PAGE_TOKENS
        grouping = group, cached_row, page_rows, spacing, cached.aligned(cache, dims)
    pages = triton.cdiv(max(window.size, top), PAGE_TOKENS)
    splits = Splits.of(out, kv_heads, tiles, pages, workspace)
    _attend_window[splits.grid](
        *rings.arguments(window.rows, window.ring, batch), queries, queries.stride(0),
        cache, batch.owners, table, table.stride(0),
        chosen, 0 if chosen is None else chosen.stride(0), top,
        sinks, splits.partials, out, out.stride(0), float(scale),
        heads, kv_heads, dims, row, window.ring.shape[1], window.size, window.first, *grouping,
        tiles.queries, tiles.keys, tile_dims,
        num_warps=tiles.warps, num_stages=1,
    )  # fmt: skip
    splits.merge(out)
