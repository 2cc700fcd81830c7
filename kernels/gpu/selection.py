"""Each token's highest ranks, in ascending order of their places. Of equal ones the earlier wins.

The lowest rank that is chosen is found a byte at a time, from counts of each byte's values. A
token's ranks are divided among programs that count apart, so the result never varies.
Every grid is (tokens, splits).
"""

import triton
import triton.language as tl

TILE = tl.constexpr(1024)
BYTES = tl.constexpr(4)


@triton.jit
def share(length, STEP: tl.constexpr):
    """Where this program's part of `length` begins and ends."""
    each = tl.cdiv(length, tl.num_programs(1) * STEP) * STEP
    return tl.program_id(1) * each, tl.minimum(length, (tl.program_id(1) + 1) * each)


@triton.jit
def listed_row(blocks, blocks_token, place, inside, SIZE: tl.constexpr):
    """The row at each place among the token's blocks, if it has any."""
    if blocks is not None:
        block = tl.load(blocks + tl.program_id(0) * blocks_token + place // SIZE, inside, 0)
        place = block * SIZE + place % SIZE
    return place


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
def count(ranks, ranks_token, lengths, counts, top, BYTE: tl.constexpr, SPLITS: tl.constexpr):
    """Fill counts[token, BYTE, split], of the ranks whose earlier bytes are the cut's."""
    ranks += tl.program_id(0).to(tl.int64) * ranks_token
    counts += tl.program_id(0) * (BYTES * SPLITS * 256)
    length = tl.load(lengths + tl.program_id(0))
    begin, end = share(length, TILE)
    prefix, _, _, _ = _cut(counts, tl.minimum(top, length), BYTE, SPLITS)
    found = tl.zeros((256,), tl.int32)
    for first in range(begin, end, TILE):
        position = first + tl.arange(0, TILE)
        lead = tl.load(ranks + position, position < end, 0) >> (8 * (BYTES - 1 - BYTE))
        matches = (position < end) & (lead >> 8 == prefix)
        found += tl.histogram((lead & 255).to(tl.int32), 256, matches)
    tl.store(counts + (BYTE * SPLITS + tl.program_id(1)) * 256 + tl.arange(0, 256), found)


@triton.jit(do_not_specialize_on_alignment=["positions", "blocks", "chosen"])
def pick(
    ranks, ranks_token, lengths, counts, top, positions, blocks, blocks_token, chosen, chosen_token,
    SPLITS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """A row that is chosen gives the positions of its GROUP tokens."""
    ranks += tl.program_id(0).to(tl.int64) * ranks_token
    counts += tl.program_id(0) * (BYTES * SPLITS * 256)
    chosen += tl.program_id(0) * chosen_token
    length = tl.load(lengths + tl.program_id(0))
    begin, end = share(length, TILE)
    cut, wanted, above, equal = _cut(counts, tl.minimum(top, length), BYTES, SPLITS)
    place = above + tl.minimum(equal, wanted)
    for first in range(begin, end, TILE):
        position = first + tl.arange(0, TILE)
        rank = tl.load(ranks + position, position < end, 0)
        tied = ((position < end) & (rank == cut)).to(tl.int32)
        taken = ((rank > cut) | ((tied > 0) & (equal + tl.cumsum(tied) <= wanted))).to(tl.int32)
        to = chosen + (place + tl.cumsum(taken) - 1) * GROUP
        row = listed_row(blocks, blocks_token, position, taken > 0, SIZE)
        for member in tl.static_range(GROUP):
            tl.store(to + member, row * GROUP + member, taken > 0)
        place += tl.sum(taken)
        equal += tl.sum(tied)
    # Then the token's unfinished group, and -1 for the rest.
    filled, width = tl.minimum(length, top) * GROUP, (top + 1) * GROUP - 1
    last = tl.load(positions + tl.program_id(0)) if GROUP > 1 else -1
    for first in range(filled + tl.program_id(1) * TILE, width, SPLITS * TILE):
        rest = first + tl.arange(0, TILE)
        own = length * GROUP + rest - filled
        tl.store(chosen + rest, tl.where(own <= last, own, -1), rest < width)
