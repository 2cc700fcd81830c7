"""A sequence's latest rows: those of this step, and before them those in its slot's ring.

A step may overwrite rows that its own tokens read. So whatever reads them comes first, then
`fill_snapshots`, and then `advance`, each in a launch of its own.
Every grid is (tokens, tiles of channels).
"""

import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.ops import REWIND_TOKENS, Batch

REWIND = tl.constexpr(REWIND_TOKENS)


def arguments(x: Tensor, ring: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    """Those with which `find` and every kernel here begin."""
    return x, x.stride(0), ring, ring.stride(0), batch.positions, batch.slots


@triton.jit
def find(
    x, x_token, ring, ring_slot, positions, slots, age, ROWS: tl.constexpr, DIMS: tl.constexpr
):
    """The row `age` tokens before this program's, and whether its sequence reaches that far."""
    token = tl.program_id(0)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    here = tl.load(slots + token - age, token >= age, -1) == slot
    kept = ring + slot.to(tl.int64) * ring_slot + (position + ROWS - age) % ROWS * DIMS
    return tl.where(here, x + (token - age).to(tl.int64) * x_token, kept), position >= age


@triton.jit
def convolve(
    x, x_token, ring, ring_slot, positions, slots, taps, out, out_token,
    ROWS: tl.constexpr, DIMS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
    SILU: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for tap in tl.static_range(TAPS):
        age = (TAPS - 1 - tap) * DILATION
        row, exists = find(x, x_token, ring, ring_slot, positions, slots, age, ROWS, DIMS)
        value = tl.load(row + channel, exists & (channel < DIMS), 0.0)
        total += value * tl.load(taps + tap * DIMS + channel, channel < DIMS, 0.0)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token.to(tl.int64) * out_token + channel, total, channel < DIMS)


@triton.jit
def compress(
    x, x_token, ring, ring_slot, positions, slots, biases, out, out_token,
    ROWS: tl.constexpr, DIMS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    TILE_SPAN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A row of `out` has DIMS values, and takes in SPAN tokens: one group or two."""
    WIDTH: tl.constexpr = SPAN // GROUP * DIMS
    token, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    mean = tl.zeros((TILE,), tl.float32)
    if (tl.load(positions + token) + 1) % GROUP == 0:
        age = tl.arange(0, TILE_SPAN)[:, None]
        rows, exists = find(x, x_token, ring, ring_slot, positions, slots, age, ROWS, 2 * WIDTH)
        place, inside = SPAN - 1 - age, exists & (age < SPAN)
        column = place // GROUP * DIMS + channel[None, :]
        gates = tl.load(rows + WIDTH + column, inside, float("-inf"))
        gates += tl.load(biases + place % GROUP * WIDTH + column, inside, 0.0)
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        mean = tl.sum(shares * tl.load(rows + column, inside, 0.0), 0) / tl.sum(shares, 0)
    tl.store(out + token.to(tl.int64) * out_token + channel, mean)


@triton.jit
def fill_snapshots(
    x, x_token, ring, ring_slot, positions, slots, snapshots,
    ROWS: tl.constexpr, DIMS: tl.constexpr, REACH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A long ring is saved whole, so it must hold nothing of the slot's last owner."""
    token, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    snapshot, position = tl.load(snapshots + token).to(tl.int64), tl.load(positions + token)
    if snapshot >= 0:
        for age in range(ROWS if REACH > REWIND else REACH):
            row, exists = find(x, x_token, ring, ring_slot, positions, slots, age, ROWS, DIMS)
            value = tl.load(row + channel, exists & (age < REACH) & (channel < DIMS), 0.0)
            to = ring + snapshot * ring_slot + (position + ROWS - age) % ROWS * DIMS
            tl.store(to + channel, value, channel < DIMS)


@triton.jit(do_not_specialize=["tokens"])
def advance(
    x, x_token, ring, ring_slot, positions, slots, tokens,
    ROWS: tl.constexpr, DIMS: tl.constexpr, NEWEST: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each slot's NEWEST rows join its ring."""
    token, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + token)
    if tl.load(slots + token + NEWEST, token + NEWEST < tokens, -1) != slot:
        row = slot.to(tl.int64) * ring_slot + tl.load(positions + token) % ROWS * DIMS
        value = tl.load(x + token.to(tl.int64) * x_token + channel, channel < DIMS)
        tl.store(ring + row + channel, value, channel < DIMS)
