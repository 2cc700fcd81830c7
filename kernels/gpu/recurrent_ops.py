"""The operations of `CudaOps` for recurrent layers and gates. They need no scratch memory."""

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.gpu import gating, recurrent
from moeray.kernels.ops import Batch, DeltaInputs, DeltaState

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
        grid, rows = (tokens, cdiv(dims, tile)), (x, x.stride(0))
        where = history, history.stride(0), batch.positions, batch.slots
        recurrent.convolve[grid](
            *rows, taps, *where, out, out.stride(0), dims, len(taps), dilation, silu, tile
        )
        recurrent.remember[grid](
            *rows, *where, batch.snapshots, dims, (len(taps) - 1) * dilation, tile
        )
        recurrent.advance[grid](*rows, *where, tokens, dims, tile)

    def delta_rule(self, x: DeltaInputs, state: DeltaState, batch: Batch, out: Tensor) -> None:
        """Queries, keys and values share one stride. So do the gates, and the state's arrays."""
        tokens, heads, dims = x.values.shape
        recurrent.delta_rule[tokens, heads, dims // recurrent.PANEL.value](
            x.queries, x.keys, x.values, x.values.stride(0),
            x.rates, x.decays, x.rates.stride(0), x.decay_scales, x.decay_biases,
            state.matrices, state.folded, state.log, state.log.stride(0),
            batch.positions, batch.slots, batch.snapshots, tokens, out, out.stride(0),
            x.keys.shape[1], heads, dims, x.tiled, padded(dims),
        )  # fmt: skip

    def gate(self, gates: Tensor, silu: bool, x: Tensor) -> None:
        tokens, dims = x.shape
        tile = min(padded(dims), TILE)
        gating.gate[tokens, cdiv(dims, tile)](
            gates, gates.stride(0), x, x.stride(0), dims, silu, tile
        )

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

    def add_to_streams(self, x: Tensor, gates: Tensor, streams: Tensor) -> None:
        tokens, count, dims = streams.shape
        gating.add_to_streams[tokens, count](
            x, x.stride(0), gates, gates.stride(0), streams, streams.stride(0),
            dims, padded(dims), num_warps=8,
        )  # fmt: skip
