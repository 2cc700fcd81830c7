"""The gated delta net: a short convolution, then a matrix for each head that sums up the past."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import REWIND_TOKENS, RING_ROWS, DeltaInputs, DeltaState, Ops, Tensor
from moeray.workers.models.mixers.mixer import Mixer, MixerBuffers, by_head, unsupported_heads
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Facts, MixerSpec, SequenceArray, Weight, unless_default

MOST_HEAD_DIMS = 256
UNIT_EPS = 1e-6  # under the root, when queries and keys get unit length
# Tensors that some files join, and their parts. The interleaved forms go by key head.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
INTERLEAVED = {"attn_qkv_gate": "ssm_in", "ssm_beta_alpha": "ssm_ba"}


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    key_heads: int
    value_heads: int
    head_dims: int
    taps: int  # of the convolution
    norm_eps: float
    silu_gate: bool = True  # or a sigmoid, on the output
    tiled: bool = False  # as `DeltaInputs` has it
    decay_floor: float = 0.0  # the same

    joined_tensors: ClassVar[Mapping[str, Sequence[str]]] = JOINED

    @property
    def key_dims(self) -> int:
        return self.key_heads * self.head_dims

    @property
    def value_dims(self) -> int:
        return self.value_heads * self.head_dims

    @property
    def channels(self) -> int:
        """Queries, keys and values, which pass the convolution."""
        return 2 * self.key_dims + self.value_dims

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        heads = self.value_heads
        tensors = {
            "ssm_conv1d": Weight(1, self.channels * self.taps),
            "ssm_a": Weight(1, heads),
            "ssm_dt.bias": Weight(1, heads),
            "ssm_norm": Weight(1, self.head_dims),
            "ssm_out": Weight(hidden, self.value_dims),
        }
        if "ssm_in" in found:
            tensors["ssm_in"] = Weight(self.channels + self.value_dims, hidden)
        else:
            tensors["attn_qkv"] = Weight(self.channels, hidden)
            tensors["attn_gate"] = Weight(self.value_dims, hidden)
        if "ssm_ba" in found:
            return tensors | {"ssm_ba": Weight(2 * heads, hidden, "exact")}
        return tensors | dict.fromkeys(("ssm_beta", "ssm_alpha"), Weight(heads, hidden, "exact"))

    def buffers(self) -> dict[str, Buffer]:
        return {
            "queries": Buffer(self.channels + self.value_dims),  # keys, values and gates too
            "convolved": Buffer(self.channels),
            "delta_gates": Buffer(2 * self.value_heads),
            "attended": Buffer(self.value_dims),
        }

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        heads = self.value_heads
        delta = {
            name: SequenceArray(heads, width, saved_rows=0 if name == "log" else heads)
            for name, width in DeltaState.widths(self.head_dims, bool(self.decay_floor)).items()
        }
        return delta | {"history": SequenceArray(RING_ROWS, self.channels, self.taps - 1)}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        return {
            "delta_net": [self.key_heads, self.value_heads, self.head_dims, self.taps],
            "norm_eps": self.norm_eps,
            "silu_gate": self.silu_gate,
            "tiled": self.tiled,
        } | unless_default(decay_floor=(self.decay_floor, 0.0))

    def unsupported(self) -> str | None:
        if self.head_dims > MOST_HEAD_DIMS:
            return f"recurrent heads of {self.head_dims} values"
        if self.taps > REWIND_TOKENS + 1:
            return f"a convolution over {self.taps} tokens"
        return unsupported_heads(self.head_dims)

    def operations(self, depth: int, expanded: bool = False) -> int:
        return 6 * self.value_dims * self.head_dims


class DeltaRule(Mixer[DeltaNetSpec]):
    """All but `project`, which fills the buffers "queries" and "delta_gates"."""

    def __init__(
        self,
        spec: DeltaNetSpec,
        weights: WeightSource,
        state: Mapping[str, Tensor],
        taps: NDArray[np.float32],
        output: str,
    ) -> None:
        super().__init__(spec, state)
        dims = spec.head_dims
        self._taps = weights.constant(taps.reshape(-1, spec.taps).T)
        self._decay = weights.vector("ssm_a"), weights.vector("ssm_dt.bias")
        # An RMS norm with these gives keys unit length, and queries that over the root of `dims`.
        self._units = [weights.constant(np.full(dims, dims**-p, np.float32)) for p in (1, 0.5)]
        self._norm, self._output = weights.vector("ssm_norm"), weights.matrix(output)
        self._delta = DeltaState(state["matrices"], state["folded"], state["log"])

    def mix(self, ops: Ops, b: MixerBuffers) -> None:
        spec, heads = self.spec, self.spec.value_heads
        x, gates, attended = (b.own[name] for name in ("convolved", "delta_gates", "attended"))
        projected, history = b.own["queries"][:, : spec.channels], self.state["history"]
        ops.convolve(projected, self._taps, 1, True, history, b.batch, x)
        queries, keys = x[:, : spec.key_dims], x[:, spec.key_dims : 2 * spec.key_dims]
        for part, unit in zip((queries, keys), self._units, strict=True):
            ops.rms_norm(part, unit, UNIT_EPS / spec.head_dims, part)
        inputs = DeltaInputs(
            by_head(queries, spec.key_heads),
            by_head(keys, spec.key_heads),
            by_head(x[:, 2 * spec.key_dims :], heads),
            gates[:, :heads],
            gates[:, heads:],
            *self._decay,
            spec.tiled,
            spec.decay_floor,
        )
        ops.delta_rule(inputs, self._delta, b.batch, by_head(attended, heads))
        ops.rms_norm(attended, self._norm, spec.norm_eps, attended)
        ops.gate(b.own["queries"][:, spec.channels :], spec.silu_gate, attended)
        ops.project(attended, (self._output, b.out))


class DeltaNet(DeltaRule):
    def __init__(
        self, spec: DeltaNetSpec, weights: WeightSource, state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(spec, weights, state, weights.floats("ssm_conv1d"), "ssm_out")
        dims, share = spec.head_dims, spec.value_heads // spec.key_heads
        self._inputs = _projection(weights, "attn_qkv_gate", spec, [dims] * 2 + [share * dims] * 2)
        self._gates = _projection(weights, "ssm_beta_alpha", spec, [share] * 2)

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        products = [(matrix, b.own["queries"][:, span]) for matrix, span in self._inputs]
        products += [(matrix, b.own["delta_gates"][:, span]) for matrix, span in self._gates]
        ops.project(b.hidden, *products)


def _projection(
    weights: WeightSource, name: str, spec: DeltaNetSpec, sizes: Sequence[int]
) -> list[tuple[Tensor, slice]]:
    """Matrices, and the columns that each fills. `sizes` are those of one key head's parts."""
    if INTERLEAVED[name] in weights:
        rows = _part_by_part(spec.key_heads, sizes)
        return [(weights.ops.place(weights.packed(INTERLEAVED[name], rows)), slice(None))]
    first, second = (weights.matrix(part) for part in JOINED[name])
    cut = spec.key_heads * sum(sizes[:-1])
    return [(first, slice(cut)), (second, slice(cut, None))]


def _part_by_part(heads: int, sizes: Sequence[int]) -> NDArray[np.intp]:
    rows = np.arange(heads * sum(sizes)).reshape(heads, -1)
    return np.concatenate([part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)])
