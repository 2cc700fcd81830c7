"""How a sublayer reads the residual, and adds to it: through a norm, or through streams' gates."""

from typing import Literal, TypeAlias

import numpy as np

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.mixers.mixer import by_head
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import ModelSpec, Streams, Weight

Reader: TypeAlias = Literal["attn", "ffn", "output", "nextn"]  # the last two are heads
NORMS = {
    "attn": "attn_norm",
    "ffn": "ffn_norm",
    "output": "output_norm",
    "nextn": "nextn.shared_head_norm",
}
GATES = {"attn": "hc_attn", "ffn": "hc_ffn", "output": "output_hc", "nextn": "nextn.hc_head"}
JOINED = {f"hc_{n}_down_inject": (f"hc_{n}_down", f"hc_{n}_inject") for n in ("attn", "ffn")}


def residual_tensors(spec: ModelSpec, reader: Reader) -> dict[str, Weight]:
    if not (streams := spec.streams):
        return {NORMS[reader]: Weight(1, spec.hidden)}
    wide, name = spec.residual_dims, GATES[reader]
    tensors = {
        f"{name}_norm": Weight(1, wide),
        f"{name}_down": Weight(streams.rank, wide, "q8"),
        f"{name}_up": Weight(wide, streams.rank, "q8"),
    }
    if reader in ("attn", "ffn"):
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
        self._spec = spec = weights.spec
        each = weights.floats(name).reshape(-1, spec.hidden) * np.float32(scale)
        self._weights = weights.constant(each)

    def apply(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        streams = each_stream(self._spec, x), each_stream(self._spec, out)
        for weight, own, to in zip(self._weights, *streams, strict=True):
            ops.rms_norm(own, weight, self._spec.norm_eps, to)


Residual: TypeAlias = Normed | Gated


def load_residual(weights: WeightSource, reader: Reader) -> Residual:
    streams = weights.spec.streams
    return Gated(weights, reader, streams) if streams else Normed(weights, reader)


def each_stream(spec: ModelSpec, x: Tensor) -> list[Tensor]:
    return [x[:, at : at + spec.hidden] for at in range(0, spec.residual_dims, spec.hidden)]
