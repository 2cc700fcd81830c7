"""Choosing the positions that a token attends to: a score for each, then the best of them.

The lowest score that is chosen is found a byte at a time, from counts of each byte's values. A
token's positions are divided among programs that count apart, so the result never varies.
Every length is read on the device, so one graph serves any context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached
from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.gpu.scratch import ALIGNMENT, Scratch
from moeray.kernels.ops import PAGE_TOKENS, Batch

PROGRAMS = 512  # positions are split until there are about this many
SPLITS = 32  # at most, where scores are counted
TILE = tl.constexpr(1024)
BYTES = tl.constexpr(4)


@triton.jit
def _share(positions, GROUP: tl.constexpr, STEP: tl.constexpr):
    """This program's keys, each of GROUP tokens. Every grid here is (tokens, splits)."""
    length = (tl.load(positions + tl.program_id(0)) + 1) // GROUP
    share = tl.cdiv(length, tl.num_programs(1) * STEP) * STEP
    return tl.program_id(1) * share, tl.minimum(length, (tl.program_id(1) + 1) * share), length


@triton.jit
def _score(
    queries, query_token, query_head, weights, weights_token,
    cache, positions, owners, page_table, table_row, ranks,
    HEADS: tl.constexpr, DIMS: tl.constexpr, KEY_AT: tl.constexpr, ROW: tl.constexpr,
    PAGE: tl.constexpr, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIMS: tl.constexpr,
):  # fmt: skip
    """`ranks` gets unsigned integers that order as the scores do."""
    token, head, dim = tl.program_id(0), tl.arange(0, TILE_HEADS), tl.arange(0, TILE_DIMS)[None, :]
    queries += token * query_token + head[:, None] * query_head + dim
    query = narrow(tl.load(queries, (head < HEADS)[:, None] & (dim < DIMS), 0.0), tl.bfloat16)
    weight = tl.full((TILE_HEADS,), 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(weights + token * weights_token + head, head < HEADS, 0.0)
    pages = page_table + tl.load(owners + token) * table_row
    ranks += token.to(tl.int64) * table_row * (PAGE // GROUP)
    begin, end, _ = _share(positions, GROUP, PAGE)
    for first in range(begin, end, PAGE):
        position = first + tl.arange(0, PAGE)
        seen = position < end
        rows = cached.find(cache, pages, position, seen, ROW, PAGE // GROUP)
        keys = cached.read(rows, seen, KEY_AT, DIMS, TILE_DIMS)
        products = dot(keys, tl.trans(query), tl.zeros((PAGE, TILE_HEADS), tl.float32))
        score = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # also for -0
        bits ^= (bits >> 31) | -0x80000000
        tl.store(ranks + position, bits.to(tl.uint32, bitcast=True), seen)


@triton.jit
def _cut(counts, wanted, KNOWN: tl.constexpr, SPLITS: tl.constexpr):
    """The first KNOWN bytes of the lowest rank that is chosen, and how many that begin so are.

    Also how many ranks of the earlier splits begin with more than that, and with just that.
    """
    value, split = tl.arange(0, 256), tl.arange(0, SPLITS)[:, None]
    earlier = split < tl.program_id(1)
    prefix, above, equal = tl.zeros((), tl.uint32), 0, 0
    for byte in tl.static_range(KNOWN):
        each = tl.load(counts + (byte * SPLITS + split) * 256 + value[None, :])
        total, before = tl.sum(each, 0), tl.sum(tl.where(earlier, each, 0), 0)
        digit = tl.max(tl.where(tl.cumsum(total, 0, reverse=True) >= wanted, value, 0))
        prefix = (prefix << 8) | digit.to(tl.uint32)
        wanted -= tl.sum(tl.where(value > digit, total, 0))
        above += tl.sum(tl.where(value > digit, before, 0))
        equal = tl.sum(tl.where(value == digit, before, 0))
    return prefix, wanted, above, equal


@triton.jit
def _count(
    ranks, ranks_token, positions, counts, top,
    BYTE: tl.constexpr, SPLITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Fill counts[token, BYTE, split], of the ranks whose earlier bytes are the cut's."""
    ranks += tl.program_id(0).to(tl.int64) * ranks_token
    counts += tl.program_id(0) * (BYTES * SPLITS * 256)
    begin, end, length = _share(positions, GROUP, TILE)
    prefix, _, _, _ = _cut(counts, tl.minimum(top, length), BYTE, SPLITS)
    found = tl.zeros((256,), tl.int32)
    for first in range(begin, end, TILE):
        position = first + tl.arange(0, TILE)
        lead = tl.load(ranks + position, position < end, 0) >> (8 * (BYTES - 1 - BYTE))
        matches = (position < end) & (lead >> 8 == prefix)
        found += tl.histogram((lead & 255).to(tl.int32), 256, matches)
    tl.store(counts + (BYTE * SPLITS + tl.program_id(1)) * 256 + tl.arange(0, 256), found)


@triton.jit
def _pick(
    ranks, ranks_token, positions, counts, top, chosen, chosen_token,
    SPLITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    ranks += tl.program_id(0).to(tl.int64) * ranks_token
    counts += tl.program_id(0) * (BYTES * SPLITS * 256)
    chosen += tl.program_id(0) * chosen_token
    begin, end, length = _share(positions, GROUP, TILE)
    cut, wanted, above, equal = _cut(counts, tl.minimum(top, length), BYTES, SPLITS)
    place = above + tl.minimum(equal, wanted)
    for first in range(begin, end, TILE):
        position = first + tl.arange(0, TILE)
        rank = tl.load(ranks + position, position < end, 0)
        tied = ((position < end) & (rank == cut)).to(tl.int32)
        taken = ((rank > cut) | ((tied > 0) & (equal + tl.cumsum(tied) <= wanted))).to(tl.int32)
        to = chosen + (place + tl.cumsum(taken) - 1) * GROUP
        for member in tl.static_range(GROUP):
            tl.store(to + member, position * GROUP + member, taken > 0)
        place += tl.sum(taken)
        equal += tl.sum(tied)
    # Then the token's unfinished group, and -1 for the rest.
    filled, width = tl.minimum(length, top) * GROUP, (top + 1) * GROUP - 1
    last = tl.load(positions + tl.program_id(0))
    for first in range(filled + tl.program_id(1) * TILE, width, SPLITS * TILE):
        rest = first + tl.arange(0, TILE)
        own = length * GROUP + rest - filled
        tl.store(chosen + rest, tl.where(own <= last, own, -1), rest < width)


def choose(
    scratch: Scratch,
    queries: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    batch: Batch,
    chosen: Tensor,
) -> None:
    """As many tokens at a time as the scratch memory holds the scores of."""
    tokens, heads, dims = queries.shape
    table, group = batch.page_table, PAGE_TOKENS // cache.shape[1]
    top, longest = chosen.shape[1] // group, table.stride(0) * cache.shape[1]
    splits = SPLITS if tokens * SPLITS <= PROGRAMS else 1
    per_token = longest + BYTES.value * splits * 256
    most = min(tokens, max((scratch.nbytes - ALIGNMENT) // (4 * per_token), 1))
    ranks, counts = scratch.take(torch.int32, (most, longest), (most, per_token - longest))
    ranks = ranks.view(torch.uint32)
    for first in range(0, tokens, most):
        own = slice(first, first + most)
        positions = batch.positions[own]
        count = len(positions)
        weighing = (None, 0) if weights is None else (weights[own], weights.stride(0))
        _score[count, min(triton.cdiv(PROGRAMS, count), table.shape[1])](
            queries[own], *queries.stride()[:2], *weighing,
            cache, positions, batch.owners[own], table, table.stride(0), ranks,
            heads, dims, cached.row_values(cache) - dims, cache.stride(1),
            PAGE_TOKENS, group, triton.next_power_of_2(max(heads, 16)), cached.tile_of(dims),
        )  # fmt: skip
        for byte in range(BYTES.value):
            _count[count, splits](ranks, longest, positions, counts, top, byte, splits, group)
        _pick[count, splits](
            ranks, longest, positions, counts, top, chosen[own], chosen.stride(0), splits, group
        )
