"""The operations of `CudaOps` for slots, gates and streams. They need no scratch memory."""

from math import gcd

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.gpu import gating, recurrent, rings
from moeray.kernels.gpu.streams import add_to_streams, read_streams, weigh_streams
from moeray.kernels.ops import (
    REWIND_TOKENS,
    RING_ROWS,
    Batch,
    DeltaInputs,
    DeltaState,
    StreamWeighing,
)

TILE = 1024


class RecurrentOps:
    """Heads and streams must lie side by side within a token's row."""

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        dilation: int,
        silu: bool,
        history: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None:
        tokens, dims = x.shape
        tile = min(padded(dims), TILE)
        rings.convolve[tokens, cdiv(dims, tile)](
            *rings.arguments(x, history, batch), taps, out, out.stride(0),
            history.shape[1], dims, len(taps), dilation, silu, tile,
        )  # fmt: skip
        self.remember(x, (len(taps) - 1) * dilation, history, batch)

    def remember(self, x: Tensor, reach: int, ring: Tensor, batch: Batch) -> None:
        (tokens, dims), rows = x.shape, ring.shape[1]
        tile = min(padded(dims), TILE)
        grid, where = (tokens, cdiv(dims, tile)), rings.arguments(x, ring, batch)
        rings.fill_snapshots[grid](*where, batch.snapshots, rows, dims, reach, tile)
        rings.advance[grid](*where, tokens, rows, dims, max(reach, REWIND_TOKENS), tile)

    def compress(
        self, x: Tensor, biases: Tensor, history: Tensor, batch: Batch, out: Tensor
    ) -> None:
        (tokens, dims), (group, width) = out.shape, biases.shape
        span = width // dims * group
        tile = gcd(dims, 4 * TILE // padded(span))
        rings.compress[tokens, dims // tile](
            *rings.arguments(x, history, batch), biases, out, out.stride(0),
            history.shape[1], dims, group, span, padded(span), tile,
        )  # fmt: skip
        self.remember(x, span - 1, history, batch)

    def delta_rule(self, x: DeltaInputs, state: DeltaState, batch: Batch, out: Tensor) -> None:
        """Queries, keys and values share one stride. So do the gates, and the state's arrays."""
        tokens, heads, dims = x.values.shape
        recurrent.delta_rule[tokens, heads, dims // recurrent.PANEL.value](
            x.queries, x.keys, x.values, x.values.stride(0),
            x.rates, x.decays, x.rates.stride(0), x.decay_scales, x.decay_biases,
            state.matrices, state.folded, state.log, state.log.stride(0),
            batch.positions, batch.slots, batch.snapshots, tokens, out, out.stride(0),
            x.keys.shape[1], heads, dims, x.tiled,
            float(x.decay_floor), state.log.shape[2] // RING_ROWS, padded(dims),
        )  # fmt: skip

    def gate(self, gates: Tensor, silu: bool, x: Tensor) -> None:
        tokens, dims = x.shape
        tile = min(padded(dims), TILE)
        gating.gate[tokens, cdiv(dims, tile)](
            gates, gates.stride(0), x, x.stride(0), dims, silu, tile
        )

    def gelu(self, x: Tensor, exact: bool) -> None:
        tokens, dims = x.shape
        tile = min(padded(dims), TILE)
        gating.gelu[tokens, cdiv(dims, tile)](x, x.stride(0), dims, exact, tile)

    def gate_by_dot(self, hidden: Tensor, weight: Tensor, x: Tensor) -> None:
        tokens, dims = x.shape
        gating.gate_by_match[tokens, 1](
            hidden, hidden.stride(0), weight, 0, x, x.stride(0), x, x.stride(0),
            dims, False, padded(dims), num_warps=8,
        )  # fmt: skip

    def gate_by_match(self, keys: Tensor, queries: Tensor, value: Tensor, out: Tensor) -> None:
        tokens, streams, dims = out.shape
        gating.gate_by_match[tokens, streams](
            keys, keys.stride(0), queries, queries.stride(0), value, value.stride(0),
            out, out.stride(0), dims, True, padded(dims), num_warps=8,
        )  # fmt: skip

    def sum_streams(self, streams: Tensor, out: Tensor) -> None:
        torch.sum(streams, 1, out=out)

    def weigh_streams(
        self, streams: Tensor, products: Tensor, how: StreamWeighing, out: Tensor
    ) -> None:
        tokens, count, dims = streams.shape
        weigh_streams[(tokens,)](
            streams, streams.stride(0), products, products.stride(0), how.scales, how.biases,
            float(how.eps), float(how.norm_eps), out, out.stride(0),
            count, dims, products.shape[1], products.stride(1), out.shape[1] > count, how.rounds,
            padded(count), min(padded(count * dims), 4 * TILE),
        )  # fmt: skip

    def read_streams(self, streams: Tensor, reads: Tensor, mixes: Tensor, out: Tensor) -> None:
        tokens, count, dims = streams.shape
        tile = min(padded(dims), TILE)
        mixing = (mixes, mixes.stride(0)) if mixes.shape[1] else (None, 0)
        read_streams[tokens, cdiv(dims, tile)](
            streams, streams.stride(0), reads, reads.stride(0), *mixing, out, out.stride(0),
            count, dims, padded(count), tile,
        )  # fmt: skip

    def add_to_streams(self, x: Tensor, gates: Tensor, streams: Tensor) -> None:
        tokens, count, dims = streams.shape
        add_to_streams[tokens, count](
            x, x.stride(0), gates, gates.stride(0), streams, streams.stride(0),
            dims, padded(dims), num_warps=8,
        )  # fmt: skip
