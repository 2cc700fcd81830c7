"""Choosing a token's experts, and adding up what they give. Each program handles one token."""

import triton
import triton.language as tl

from moeray.kernels.gpu.gating import softplus


@triton.jit
def route(
    logits, logits_token, bias, table, tokens, ids, weights, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    ACTIVE: tl.constexpr, SCORING: tl.constexpr, NORMALIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr, TILE_SIZE: tl.constexpr, TILE_ACTIVE: tl.constexpr,
):  # fmt: skip
    """Experts are GROUPS groups of SIZE. Of equal scores, the first wins.

    In place of `bias` it may get `table`, [vocabulary, ACTIVE], which has the winners of `tokens`.
    """
    token, group, member = tl.program_id(0), tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_SIZE)
    inside = (group < GROUPS)[:, None] & (member < SIZE)[None, :]
    expert = tl.where(inside, group[:, None] * SIZE + member[None, :], GROUPS * SIZE)
    scores = tl.load(logits + token * logits_token + expert, inside, float("-inf"))
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = tl.where(inside, scores, float("-inf"))
    if bias is not None:
        ranks += tl.load(bias + expert, inside, 0.0)

    if KEPT < GROUPS:
        rest, merit = ranks, tl.zeros((TILE_GROUPS,), tl.float32)
        for _ in tl.static_range(BEST):
            best, at = tl.max(rest, 1, return_indices=True)
            merit += best
            rest = tl.where(member[None, :] == at[:, None], float("-inf"), rest)
        ties = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((merit[None, :] > merit[:, None]) | ties).to(tl.int32), 1)
        ranks = tl.where((ahead < KEPT)[:, None], ranks, float("-inf"))

    lane = tl.arange(0, TILE_ACTIVE)
    chosen, shares = tl.zeros((TILE_ACTIVE,), tl.int32), tl.zeros((TILE_ACTIVE,), tl.float32)
    for turn in range(ACTIVE):
        if table is None:
            winner = tl.min(tl.where(ranks == tl.max(ranks), expert, GROUPS * SIZE - 1))
        else:
            winner = tl.load(table + tl.load(tokens + token) * ACTIVE + turn).to(tl.int32)
        # Scores that are not numbers must still give ids that are safe to index with.
        winner = tl.minimum(winner, GROUPS * SIZE - 1)
        chosen = tl.where(lane == turn, winner, chosen)
        shares = tl.where(lane == turn, tl.sum(tl.where(expert == winner, scores, 0.0)), shares)
        ranks = tl.where(expert == winner, float("-inf"), ranks)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(ids + token * ACTIVE + lane, chosen, lane < ACTIVE)
    tl.store(weights + token * ACTIVE + lane, shares * scale, lane < ACTIVE)


@triton.jit
def defer(weights, ids, late, COUNT: tl.constexpr, ACTIVE: tl.constexpr, TILE: tl.constexpr):
    lane = tl.arange(0, TILE)
    at, inside = tl.program_id(0) * ACTIVE + lane, lane < ACTIVE
    weight, expert = tl.load(weights + at, inside, float("inf")), tl.load(ids + at, inside)
    ties = (weight[None, :] == weight[:, None]) & (lane[None, :] > lane[:, None])
    light = tl.sum(((weight[None, :] < weight[:, None]) | ties).to(tl.int32), 1) < COUNT
    tl.debug_barrier()  # several threads hold each id, and one of them overwrites it
    tl.store(late + at, tl.where(light, expert, -1), inside)
    tl.store(ids + at, tl.where(light, -1, expert), inside)


@triton.jit
def divide(ids, slots, counts, elsewhere, ACTIVE: tl.constexpr, TILE: tl.constexpr):
    """Count the choices, and copy to `elsewhere` those without a slot; the others become -1."""
    lane = tl.arange(0, TILE)
    at, inside = tl.program_id(0) * ACTIVE + lane, lane < ACTIVE
    expert = tl.load(ids + at, inside, -1)
    tl.atomic_add(counts + expert, 1, expert >= 0, sem="relaxed")
    slot = tl.load(slots + expert, expert >= 0, -1)
    tl.store(elsewhere + at, tl.where(slot < 0, expert, -1), inside)


@triton.jit
def combine(
    parts, ids, weights, elsewhere, out, out_token,
    ACTIVE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the weighted sum of `parts`, [tokens, ACTIVE, DIMS], in the order of the choices.

    With `elsewhere`, add to `out` only the parts that it marks -1. The grid is (tokens, tiles).
    """
    token, dim = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    out += token * out_token + dim
    total = tl.zeros((TILE,), tl.float32)
    if elsewhere is not None:
        total = tl.load(out, dim < DIMS)
    for lane in tl.static_range(ACTIVE):
        pair = token * ACTIVE + lane
        here = (dim < DIMS) & (tl.load(ids + pair) >= 0)
        if elsewhere is not None:
            here &= tl.load(elsewhere + pair) < 0
        part = tl.load(parts + pair.to(tl.int64) * DIMS + dim, here, 0.0)
        total += tl.load(weights + pair) * part.to(tl.float32)
    tl.store(out, total, dim < DIMS)


@triton.jit(do_not_specialize=["first", "stop"])
def add_parts(
    parts, pairs, ranks, first, stop, weights, sums,
    ACTIVE: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Add `parts`, the results of pairs[first:stop], to the sums. `ranks` inverts `pairs`.

    The grid is (parts, tiles). A token's first part adds all of them, so no two programs meet.
    """
    rank, lane = tl.program_id(0).to(tl.int64) + first, tl.arange(0, LANES)
    token = tl.load(pairs + rank) // ACTIVE
    own = tl.load(ranks + token * ACTIVE + lane, lane < ACTIVE, -1)
    own = tl.where((own >= first) & (own < stop), own, stop)
    if tl.min(own, 0) != rank:
        return
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums += token * DIMS + dim
    total = tl.load(sums, dim < DIMS)
    while rank < stop:
        part = tl.load(parts + (rank - first) * DIMS + dim, dim < DIMS, 0.0)
        total += tl.load(weights + tl.load(pairs + rank)) * part.to(tl.float32)
        rank = tl.min(tl.where(own > rank, own, stop), 0)
    tl.store(sums, total, dim < DIMS)


@triton.jit
def add_rows(
    table, table_row, ids, weights, out, out_token,
    ACTIVE: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, tiles)."""
    token, dim = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    out += token * out_token + dim
    total = tl.load(out, dim < DIMS)
    for lane in tl.static_range(ACTIVE):
        expert = tl.load(ids + token * ACTIVE + lane)
        row = tl.load(table + expert * table_row + dim, (dim < DIMS) & (expert >= 0), 0.0)
        total += tl.load(weights + token * ACTIVE + lane) * row
    tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
    tl.store(out, total, dim < DIMS)
