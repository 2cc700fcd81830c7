"""The GPU's side of the mailbox (csrc/transport/mailbox.h).

`post` and `collect` can be part of a graph. A large batch is copied by `send` and `fetch`.

`peers` holds each expert worker's slot's address. The sequence number is kept only in the slot,
so the cards of one attention worker, and its successor, go on from each other.
Once `failed` is set, nothing is sent or awaited, so a step waits out one deadline at most.
"""

import triton
import triton.language as tl

from moeray.kernels.gpu.primitives import fence, nanoseconds

# The header's words.
SEQUENCE, LAYER, TOKENS, PLACEMENT = (tl.constexpr(word) for word in range(4))
ANSWERED, STATUS = tl.constexpr(32), tl.constexpr(33)
LATE = tl.constexpr(-1)  # in `failed`, which otherwise takes the server's status


@triton.jit
def _slot(peers, peer):
    return tl.multiple_of(tl.load(peers + peer).to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def _copy(source, target, count, TILE: tl.constexpr):
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        tl.store(
            target + at, tl.load(source + at, at < count).to(tl.int32, bitcast=True), at < count
        )


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def send(
    peers, failed, tokens, ids, weights, hidden,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr,
    IDS_AT: tl.constexpr, WEIGHTS_AT: tl.constexpr, HIDDEN_AT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Gather those tokens into the slots. The grid is (tokens, tiles, peers)."""
    if tl.load(failed) != 0:
        return
    row, slot = tl.program_id(0), _slot(peers, tl.program_id(2))
    token, dim = tl.load(tokens + row), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(hidden + token * WIDTH + dim, dim < WIDTH).to(tl.float32)
    tl.store(
        slot + HIDDEN_AT // 4 + row * WIDTH + dim, values.to(tl.int32, bitcast=True), dim < WIDTH
    )
    if tl.program_id(1) == 0:
        _copy(ids + token * ACTIVE, slot + IDS_AT // 4 + row * ACTIVE, ACTIVE, 32)
        _copy(weights + token * ACTIVE, slot + WEIGHTS_AT // 4 + row * ACTIVE, ACTIVE, 32)


@triton.jit(do_not_specialize=["layer", "tokens", "placement"])
def post(
    peers, failed, layer, tokens, placement, ids, weights, hidden,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr,
    IDS_AT: tl.constexpr, WEIGHTS_AT: tl.constexpr, HIDDEN_AT: tl.constexpr,
):  # fmt: skip
    """The grid is (peers,). The inputs are contiguous, or None if `send` has copied them."""
    if tl.load(failed) != 0:
        return
    slot = _slot(peers, tl.program_id(0))
    sequence = tl.load(slot + SEQUENCE, volatile=True) + 1
    if hidden is not None:
        _copy(ids, slot + IDS_AT // 4, tokens * ACTIVE, 256)
        _copy(weights, slot + WEIGHTS_AT // 4, tokens * ACTIVE, 256)
        _copy(hidden, slot + HIDDEN_AT // 4, tokens * WIDTH, 8192)
    tl.store(slot + LAYER, layer)
    tl.store(slot + TOKENS, tokens)
    tl.store(slot + PLACEMENT, placement)
    fence()
    tl.debug_barrier()
    tl.store(slot + SEQUENCE, sequence)
    fence()


@triton.jit(do_not_specialize=["count", "milliseconds"])
def collect(
    peers, count, failed, milliseconds, out,
    WIDTH: tl.constexpr, OUT_AT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Add up the replies in the peers' order. The grid is (tokens, tiles), of one warp each."""
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0) * WIDTH + dim
    deadline = nanoseconds() + milliseconds.to(tl.int64) * 1_000_000
    total = tl.zeros((TILE,), tl.float32)
    for peer in range(count):
        slot = _slot(peers, peer)
        sequence = tl.load(slot + SEQUENCE, volatile=True)
        status = tl.load(failed, volatile=True)
        while (status == 0) & (tl.load(slot + ANSWERED, volatile=True) != sequence):
            status = tl.where(nanoseconds() > deadline, LATE, tl.load(failed, volatile=True))
        fence()
        part = tl.load(slot + OUT_AT // 4 + at, dim < WIDTH, volatile=True)
        status = tl.where(status == 0, tl.load(slot + STATUS, volatile=True), status)
        tl.store(failed, status, status != 0)
        total += tl.where(status == 0, part.to(tl.float32, bitcast=True), 0.0)
    tl.store(out + at, total, dim < WIDTH)


@triton.jit(do_not_specialize=["count"])
def fetch(
    peers, count, failed, out, WIDTH: tl.constexpr, OUT_AT: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """Add up replies that `collect` has waited for. The grid is (tokens, tiles)."""
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0) * WIDTH + dim
    total = tl.zeros((TILE,), tl.float32)
    for peer in range(tl.where(tl.load(failed) == 0, count, 0)):
        part = tl.load(_slot(peers, peer) + OUT_AT // 4 + at, dim < WIDTH, volatile=True)
        total += part.to(tl.float32, bitcast=True)
    tl.store(out + at, total, dim < WIDTH)
