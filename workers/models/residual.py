"""How a sublayer reads the residual, and adds to it: through a norm, or as several streams."""

from typing import Literal, TypeAlias

import numpy as np

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.hyper_connections import HyperConnection, connection_tensors
from moeray.workers.models.mixers.mixer import by_head
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import HyperConnections, ModelSpec, Streams, Weight

Reader: TypeAlias = Literal["attn", "ffn", "output", "nextn"]  # the last two are heads
NORMS = {
    "attn": "attn_norm",
    "ffn": "ffn_norm",
    "output": "output_norm",
    "nextn": "nextn.shared_head_norm",
}
GATES = {"attn": "hc_attn", "ffn": "hc_ffn", "output": "output_hc", "nextn": "nextn.hc_head"}
JOINED = {f"hc_{n}_down_inject": (f"hc_{n}_down", f"hc_{n}_inject") for n in ("attn", "ffn")}


def residual_tensors(spec: ModelSpec, reader: Reader, layer: int = 0) -> dict[str, Weight]:
    norm, writes = {NORMS[reader]: Weight(1, spec.hidden)}, reader in ("attn", "ffn")
    if not (streams := _streams_of(spec, layer)):
        return norm
    wide, name = spec.residual_dims, GATES[reader]
    if isinstance(streams, HyperConnections):
        return norm | connection_tensors(spec, streams, name, writes)
    tensors = {
        f"{name}_norm": Weight(1, wide),
        f"{name}_down": Weight(streams.rank, wide, "q8"),
        f"{name}_up": Weight(wide, streams.rank, "q8"),
    }
    if writes:
        tensors[f"{name}_inject"] = Weight(streams.count, wide, "exact")
    return tensors


class Normed:
    def __init__(self, weights: WeightSource, reader: Reader) -> None:
        self._spec, self._norm = weights.spec, weights.vector(NORMS[reader])

    def read(self, ops: Ops, b: Buffers, residual: Tensor, out: Tensor) -> None:
        """`residual` is `b.residual`, or some rows of it in `b.normed`."""
        self.normalize(ops, residual, out)

    def normalize(self, ops: Ops, residual: Tensor, out: Tensor) -> None:
        ops.rms_norm(residual, self._norm, self._spec.norm_eps, out)

    def write(self, ops: Ops, b: Buffers) -> None:
        """Add `b.update`."""
        ops.add(b.update, self._spec.residual_scale, b.residual)


class Averaged(Normed):
    """A head that reads the streams' mean."""

    def normalize(self, ops: Ops, residual: Tensor, out: Tensor) -> None:
        count = self._spec.stream_dims // self._spec.hidden
        ops.sum_streams(by_head(residual, count), out)
        ops.rms_norm(out, self._norm, self._spec.norm_eps * count**2, out)


class Gated:
    def __init__(self, weights: WeightSource, reader: Reader, streams: Streams) -> None:
        self._spec, self._streams, name = weights.spec, streams, GATES[reader]
        # Both projections and the streams' mean divide by the count, so the norm does it once.
        self._norms = StreamNorms(weights, f"{name}_norm", 1 / streams.count)
        self._down, self._up = weights.matrix(f"{name}_down"), weights.matrix(f"{name}_up")
        self._inject = weights.matrix(f"{name}_inject") if f"{name}_inject" in weights else None

    def read(self, ops: Ops, b: Buffers, residual: Tensor, out: Tensor) -> None:
        rows = len(residual)
        normed, low, gates = b.normed[:rows], b.read_rank[:rows], b.read_gates[:rows]
        self._norms.apply(ops, residual, normed)
        writing = [(self._inject, b.write_gates[:rows])] if self._inject else []
        ops.project(normed, (self._down, low), *writing)
        ops.gate(low, False, low)
        ops.project(low, (self._up, gates))
        ops.gate(gates, False, normed)
        ops.sum_streams(by_head(normed, self._streams.count), out)

    def write(self, ops: Ops, b: Buffers) -> None:
        ops.add_to_streams(b.update, b.write_gates, by_head(b.residual, self._streams.count))


class StreamNorms:
    """An RMS norm for each stream."""

    def __init__(self, weights: WeightSource, name: str, scale: float = 1) -> None:
        """Without a tensor of that name, its weights are ones."""
        self._spec = spec = weights.spec
        each = weights.floats(name) if name in weights else np.ones(spec.stream_dims, np.float32)
        each = each.reshape(-1, spec.hidden) * np.float32(scale)
        self._weights = weights.constant(each)

    def apply(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        streams = each_stream(self._spec, x), each_stream(self._spec, out)
        for weight, own, to in zip(self._weights, *streams, strict=True):
            ops.rms_norm(own, weight, self._spec.norm_eps, to)


Residual: TypeAlias = Normed | Gated | HyperConnection


def load_residual(weights: WeightSource, reader: Reader, layer: int = 0) -> Residual:
    if not (streams := _streams_of(weights.spec, layer)):
        return Normed(weights, reader)
    if isinstance(streams, Streams):
        return Gated(weights, reader, streams)
    if reader == "output" and streams.head == "mean":
        return Averaged(weights, reader)
    first = (reader, layer) == ("attn", 0)
    return HyperConnection(weights, streams, GATES[reader], NORMS[reader], first)


def each_stream(spec: ModelSpec, x: Tensor) -> list[Tensor]:
    starts = range(0, min(x.shape[1], spec.stream_dims), spec.hidden)
    return [x[:, at : at + spec.hidden] for at in starts]


def _streams_of(spec: ModelSpec, layer: int) -> Streams | HyperConnections | None:
    return spec.mtp_streams if layer == spec.main_layers else spec.streams
