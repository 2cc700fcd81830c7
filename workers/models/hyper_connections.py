"""Manifold-constrained hyper-connections (mHC): residual streams that mix with each other.

From the streams come each sublayer's weights: to read them, to write to them and to mix them.
"""

from moeray.kernels.ops import Ops, StreamWeighing, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.mixers.mixer import by_head
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import HyperConnections, ModelSpec, Weight


def connection_tensors(
    spec: ModelSpec, streams: HyperConnections, name: str, writes: bool
) -> dict[str, Weight]:
    if not writes and streams.head != "learned":
        return {}
    count = streams.weights if writes else streams.count
    return {
        f"{name}_fn": Weight(count, spec.stream_dims, "exact"),
        f"{name}_base": Weight(1, count),
        f"{name}_scale": Weight(1, 3 if writes else 1),
    }


class HyperConnection:
    """The mix happens when it reads, so that several updates can then be added."""

    def __init__(
        self, weights: WeightSource, streams: HyperConnections, name: str, norm: str, first: bool
    ) -> None:
        self._spec, self._streams, self._first = weights.spec, streams, first
        self._norm = weights.vector(norm)
        self._weigher = _Weigher(weights, streams, name) if f"{name}_fn" in weights else None

    def read(self, ops: Ops, b: Buffers, residual: Tensor, out: Tensor) -> None:
        count, wide = self._streams.count, self._spec.stream_dims
        streams, handed_on = by_head(residual[:, :wide], count), residual[:, wide : wide + count]
        weights = self._weigher.weigh(ops, b, streams) if self._weigher else handed_on
        reads, mixes = weights[:, :count], weights[:, 2 * count :]
        if not self._streams.lags:
            ops.read_streams(streams, reads, mixes, out)
        elif self._first:  # no sublayer has weighed the streams yet
            ops.copy(streams[:, 0], out)
            ops.read_streams(streams, reads, mixes, b.update)  # only for the mix
        else:
            ops.read_streams(streams, handed_on, mixes, out)
        if self._streams.lags and self._weigher:
            ops.copy(reads, handed_on)
        ops.rms_norm(out, self._norm, self._spec.norm_eps, out)

    def write(self, ops: Ops, b: Buffers) -> None:
        count = self._streams.count
        streams = by_head(b.residual[:, : self._spec.stream_dims], count)
        ops.add_to_streams(b.update, b.write_gates[:, count : 2 * count], streams)


class _Weigher:
    """Its matrix has few rows and very many columns, so threads share it out by columns."""

    def __init__(self, weights: WeightSource, streams: HyperConnections, name: str) -> None:
        count, self._parts = streams.count, streams.parts(weights.spec.hidden)
        packed = weights.packed_in_parts(f"{name}_fn", self._parts)
        self._matrix = weights.ops.place(packed, self._parts)
        scales = weights.floats(f"{name}_scale").ravel()
        self._how = StreamWeighing(
            weights.constant(scales.repeat([count, count, count * count][: len(scales)])),
            weights.vector(f"{name}_base"),
            streams.rounds,
            streams.eps,
            weights.spec.norm_eps,
        )

    def weigh(self, ops: Ops, b: Buffers, streams: Tensor) -> Tensor:
        rows = len(streams)
        products = by_head(b.read_rank[:rows], self._parts)
        weights = b.write_gates[:rows, : len(self._how.biases)]
        ops.project_groups(by_head(streams, self._parts), self._matrix, products)
        ops.weigh_streams(streams, products, self._how, weights)
        return weights
