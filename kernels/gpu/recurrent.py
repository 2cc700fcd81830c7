"""The delta rule. kernels/ops.py says how a step may treat a slot.

The grid has programs for every token, which find the ends of their slot's run by themselves.
So one graph serves any mix of sequences and drafts.
"""

import triton
import triton.language as tl

from moeray.kernels import ops
from moeray.kernels.gpu.gating import softplus

REWIND = tl.constexpr(ops.REWIND_TOKENS)
RING = tl.constexpr(ops.RING_ROWS)
PANEL = tl.constexpr(32)


@triton.jit
def _run_length(slots, tokens):
    """How many tokens have this one's slot, or 0 if it is not the first of them."""
    first = tl.program_id(0)
    slot = tl.load(slots + first)
    count = 0
    if tl.load(slots + first - 1, first > 0, -1) != slot:
        for start in range(first, tokens, 256):
            at = start + tl.arange(0, 256)
            count += tl.sum((tl.load(slots + at, at < tokens, -1) == slot).to(tl.int32))
    return count


@triton.jit(do_not_specialize=["tokens"])
def delta_rule(
    queries, keys, values, x_token, rates, decays, gates_token, decay_scales, decay_biases,
    matrices, folded, log, slot_values, positions, slots, snapshots, tokens, out, out_token,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr, TILED: tl.constexpr,
    FLOOR: tl.constexpr, ENTRY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, value heads, panels of columns). Only a run's first token works.

    It takes in the logged tokens that have come to count, and then goes through the run with its
    panel in registers. A short run's tokens are only logged, each in ENTRY values.
    With a FLOOR, each row of the state has its own decay.
    """
    BY_CHANNEL: tl.constexpr = FLOOR != 0
    count = _run_length(slots, tokens)
    if count > 0:
        first, head, panel = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
        row, column = tl.arange(0, TILE), panel * PANEL + tl.arange(0, PANEL)
        inside = row < DIMS
        channel = tl.minimum(row, DIMS - 1)[:, None] if BY_CHANNEL else 0  # of a row's decay
        decay_at = head * (DIMS if BY_CHANNEL else 1) + channel
        matrices += (head * DIMS + panel * PANEL) * DIMS
        cells = matrices + row[:, None] * PANEL + tl.arange(0, PANEL)[None, :]
        folded += head * (DIMS // PANEL) + panel
        own, start = tl.load(slots + first).to(tl.int64) * slot_values, tl.load(positions + first)
        log += own + head * RING * ENTRY

        state = tl.load(cells + own, inside[:, None] & (start > 0), 0.0)
        for position in range(tl.load(folded + own, start > 0, 0.0).to(tl.int32), start):
            entry = log + position % RING.value * ENTRY
            change = (
                tl.load(entry + row, inside, 0.0)[:, None] * tl.load(entry + DIMS + column)[None, :]
            )
            state = state * tl.load(entry + 2 * DIMS + channel) + change
        tl.debug_barrier()  # every thread must have read `folded`
        if count <= REWIND:
            tl.store(cells + own, state, inside[:, None])
            tl.store(folded + own, start.to(tl.float32))

        scale, bias = tl.load(decay_scales + head), tl.load(decay_biases + decay_at)
        for done in range(count):
            token = (first + done).to(tl.int64)
            step = tl.load(decays + token * gates_token + decay_at) + bias
            if BY_CHANNEL:
                decay = tl.exp(FLOOR * tl.sigmoid(-scale * step))
            else:
                decay = tl.exp(scale * softplus(step))
            key = tl.load(keys + token * x_token + key_head * DIMS + row, inside, 0.0)
            state *= decay
            update = tl.load(values + token * x_token + head * DIMS + column)
            update -= tl.sum(state * key[:, None], 0)
            update *= tl.sigmoid(tl.load(rates + token * gates_token + head))
            state += key[:, None] * update[None, :]
            query = tl.load(queries + token * x_token + key_head * DIMS + row, inside, 0.0)
            tl.store(
                out + token * out_token + head * DIMS + column, tl.sum(state * query[:, None], 0)
            )
            if count <= REWIND:  # every panel writes the same key and decay
                entry = log + (start + done) % RING * ENTRY
                tl.store(entry + row, key, inside)
                tl.store(entry + DIMS + column, update)
                tl.store(entry + 2 * DIMS + channel, decay)
            snapshot = tl.load(snapshots + token).to(tl.int64)
            if snapshot >= 0:
                tl.store(cells + snapshot * slot_values, state, inside[:, None])
                tl.store(folded + snapshot * slot_values, (start + done + 1).to(tl.float32))
        if count > REWIND:
            tl.store(cells + own, state, inside[:, None])
            tl.store(folded + own, (start + count).to(tl.float32))
