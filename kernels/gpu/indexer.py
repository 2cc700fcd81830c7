"""Choosing the positions that a token attends to: a score for each, then the best of them.

Every length is read on the device, so one graph serves any context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached, selection
from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.gpu.scratch import ALIGNMENT, Scratch
from moeray.kernels.ops import PAGE_TOKENS, Batch, Blocks

PROGRAMS = 512  # positions are split until there are about this many
SPLITS = 32  # at most, where scores are counted


@triton.jit(do_not_specialize_on_alignment=["weights", "positions", "owners", "blocks"])
def _score(
    queries, query_token, query_head, weights, weights_token,
    cache, positions, owners, page_table, table_row, blocks, blocks_token,
    ranks, ranks_token, lengths,
    HEADS: tl.constexpr, DIMS: tl.constexpr, KEY_AT: tl.constexpr, ROW: tl.constexpr,
    PAGE: tl.constexpr, GROUP: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
    POOL: tl.constexpr, ALIGNED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIMS: tl.constexpr,
):  # fmt: skip
    """`ranks` gets unsigned integers that order as the scores do, and `lengths` how many.

    A key stands for GROUP tokens. With `blocks`, only their rows are scored: BLOCKS runs of SIZE,
    which end with the newest. A rank is the best of POOL scores. The grid is (tokens, splits).
    """
    token, head, dim = tl.program_id(0), tl.arange(0, TILE_HEADS), tl.arange(0, TILE_DIMS)[None, :]
    queries += token * query_token + head[:, None] * query_head + dim
    query = narrow(tl.load(queries, (head < HEADS)[:, None] & (dim < DIMS), 0.0), tl.bfloat16)
    weight = tl.full((TILE_HEADS,), 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(weights + token * weights_token + head, head < HEADS, 0.0)
    weight *= cached.unit(cache)
    pages = page_table + tl.load(owners + token) * table_row
    ranks += token.to(tl.int64) * ranks_token
    length = (tl.load(positions + token) + 1) // GROUP
    if blocks is not None:
        length = tl.minimum(length, (BLOCKS - 1) * SIZE + (length + SIZE - 1) % SIZE + 1)
    pools = tl.cdiv(length, POOL)
    tl.store(lengths + token, pools, tl.program_id(1) == 0)
    begin, end = selection.share(length, PAGE)
    for first in range(begin, end, PAGE):
        place = first + tl.arange(0, PAGE)
        seen = place < end
        if blocks is None and GROUP == 1:
            rows = cached.find_run(cache, pages, first, PAGE, ROW, PAGE)
        else:
            row = selection.listed_row(blocks, blocks_token, place, seen, SIZE)
            rows = cached.find(cache, pages, row, seen, ROW, PAGE // GROUP)
        keys = cached.read(rows, seen, KEY_AT, DIMS, TILE_DIMS, ALIGNED)
        products = dot(keys, tl.trans(query), tl.zeros((PAGE, TILE_HEADS), tl.float32))
        score = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        pool = first // POOL + tl.arange(0, PAGE // POOL)
        if POOL > 1:
            score = tl.max(tl.reshape(score, (PAGE // POOL, POOL)), 1)
            score = tl.where(pool == pools - 1, float("inf"), score)  # the newest is always chosen
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # also for -0
        bits ^= (bits >> 31) | -0x80000000
        tl.store(ranks + pool, bits.to(tl.uint32, bitcast=True), pool < pools)


def choose(
    scratch: Scratch,
    queries: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    batch: Batch,
    chosen: Tensor,
    *,
    spread: int = 1,
    pool: int = 1,
    among: Blocks | None = None,
) -> None:
    """As many tokens at a time as the scratch memory holds the scores of.

    It chooses runs of `pool` rows, and gives `spread` positions for each.
    """
    (tokens, heads, dims), table = queries.shape, batch.page_table
    blocks, size = (among.chosen.shape[1], among.size) if among else (0, 0)
    top, key_at = chosen.shape[1] // spread, cached.row_values(cache) - dims
    longest = blocks * size or triton.cdiv(table.stride(0) * cache.shape[1], pool)
    splits = SPLITS if tokens * SPLITS <= PROGRAMS else 1
    widths = longest, selection.BYTES.value * splits * 256, 1
    most = min(tokens, max((scratch.nbytes - 2 * ALIGNMENT) // (4 * sum(widths)), 1))
    ranks, counts, lengths = scratch.take(torch.int32, *((most, width) for width in widths))
    ranked = ranks.view(torch.uint32), longest, lengths
    for first in range(0, tokens, most):
        own = slice(first, first + most)
        positions = batch.positions[own]
        count = len(positions)
        weighing = (None, 0) if weights is None else (weights[own], weights.stride(0))
        listing = (among.chosen[own], among.chosen.stride(0)) if among else (None, 0)
        _score[count, min(triton.cdiv(PROGRAMS, count), triton.cdiv(longest * pool, PAGE_TOKENS))](
            queries[own], *queries.stride()[:2], *weighing,
            cache, positions, batch.owners[own], table, table.stride(0), *listing, *ranked,
            heads, dims, key_at, cache.shape[2],
            PAGE_TOKENS, PAGE_TOKENS // cache.shape[1], blocks, size, pool,
            cached.aligned(cache, key_at),
            triton.next_power_of_2(max(heads, 16)), cached.tile_of(dims),
        )  # fmt: skip
        for byte in range(selection.BYTES.value):
            selection.count[count, splits](*ranked, counts, top, byte, splits)
        selection.pick[count, splits](
            *ranked, counts, top, positions, *listing, chosen[own], chosen.stride(0),
            splits, spread, size,
        )  # fmt: skip
