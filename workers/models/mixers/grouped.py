"""Grouped-query attention. A cached row is every key head, then every value head."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from moeray.kernels.gpu.backend import AttentionKind, HeadShape
from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.mixers.mixer import Mixer, MixerBuffers, by_head, unsupported_heads
from moeray.workers.models.rope import rope_facts
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import (
    Buffer,
    Facts,
    MixerSpec,
    PagedArray,
    Rope,
    RotatedKeys,
    Weight,
    unless_default,
)

HeadNorm: TypeAlias = Literal["each", "all"] | None  # an RMS norm of each head, or of all as one


@dataclass(frozen=True)
class GroupedSpec(MixerSpec):
    heads: int
    kv_heads: int
    head_dims: int
    scale: float
    rope: Rope  # turns the first values of a head, which may be all
    bias: bool = False  # of queries, keys and values
    norm: HeadNorm = None  # of queries and keys, before rope
    norm_eps: float = 1e-6
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies the output
    sinks: bool = False  # each head has the score of a further key, whose value is zero
    output_bias: bool = False

    joined_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        f"attn_qkv{end}": [f"attn_{part}{end}" for part in "qkv"] for end in ("", ".bias")
    }

    @property
    def key_dims(self) -> int:
        return self.kv_heads * self.head_dims

    @property
    def query_dims(self) -> int:
        return self.heads * self.head_dims

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        tensors = {"attn_output": Weight(hidden, self.heads * self.head_dims)}
        for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            width = heads * self.head_dims
            tensors[f"attn_{part}"] = Weight(width * (1 + (self.gated and part == "q")), hidden)
            if self.bias:
                tensors[f"attn_{part}.bias"] = Weight(1, width)
            if self.norm and part != "v":
                normed = width if self.norm == "all" else self.head_dims
                tensors[f"attn_{part}_norm"] = Weight(1, normed)
        if self.sinks:
            tensors["attn_sinks"] = Weight(1, self.heads)
        if self.output_bias:
            tensors["attn_output.bias"] = Weight(1, hidden)
        return tensors

    def buffers(self) -> dict[str, Buffer]:
        return {
            "queries": Buffer(self.query_dims * (1 + self.gated)),  # then the gates
            "kv": Buffer(2 * self.key_dims),
            "attended": Buffer(self.query_dims),
        }

    def ropes(self) -> Sequence[Rope]:
        return (self.rope,)

    def paged_arrays(self) -> dict[str, PagedArray]:
        keys = RotatedKeys(0, self.key_dims, self.head_dims, self.rope)
        return {"kv": PagedArray(2 * self.key_dims, (keys,))}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        attention = {
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "query_dims": self.head_dims,
            "scale": self.scale,
        } | unless_default(
            bias=(self.bias, False),
            norm=(self.norm, None),
            norm_eps=(self.norm_eps, 1e-6),
            gated=(self.gated, False),
            sinks=(self.sinks, False),
            output_bias=(self.output_bias, False),
        )
        return {"attention": attention, "rope": rope_facts(self.rope)}

    def unsupported(self) -> str | None:
        return unsupported_heads(self.head_dims, self.rope.dims)

    def operations(self, depth: int, expanded: bool = False) -> int:
        return 4 * depth * self.heads * self.head_dims

    def gpu_attention(self) -> AttentionKind:
        return "sinks" if self.sinks else HeadShape(self.heads, self.head_dims)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        return 4 * (step_tokens + 1) * self.heads * self.head_dims


Spec = TypeVar("Spec", bound=GroupedSpec)


class GroupedAttention(Mixer[Spec]):
    def __init__(self, spec: Spec, weights: WeightSource, state: Mapping[str, Tensor]) -> None:
        super().__init__(spec, state)
        rows = np.arange(2 * spec.query_dims).reshape(spec.heads, 2, -1).swapaxes(0, 1).ravel()
        query = weights.packed("attn_q", rows) if spec.gated else weights.packed("attn_q")
        self._matrices = {"q": weights.ops.place(query)}
        self._matrices |= {part: weights.matrix(f"attn_{part}") for part in "kv"}
        self._biases = {part: weights.vector(f"attn_{part}.bias") for part in "qkv" if spec.bias}
        self._norms = {part: weights.vector(f"attn_{part}_norm") for part in "qk" if spec.norm}
        self._output = weights.matrix("attn_output")
        self._output_bias = weights.vector("attn_output.bias") if spec.output_bias else None
        self._sinks = weights.vector("attn_sinks") if spec.sinks else None

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        spec, rope, row = self.spec, self.spec.rope, b.own["kv"]
        parts = {"q": b.own["queries"]} if queries else {}
        parts |= {"k": row[:, : spec.key_dims], "v": row[:, spec.key_dims :]}
        ops.project(b.hidden, *((self._matrices[part], x) for part, x in parts.items()))
        for part, with_gates in parts.items():
            x = with_gates[:, : spec.query_dims]
            if part in self._biases:
                ops.add_bias(self._biases[part], x)
            if part in self._norms:
                ops.rms_norm(x, self._norms[part], spec.norm_eps, x)
            if part != "v":
                heads = by_head(x, x.shape[1] // spec.head_dims)
                ops.rotate(heads[:, :, : rope.dims], b.cos_sin[rope], rope.adjacent_pairs)

    def mix(self, ops: Ops, b: MixerBuffers) -> None:
        spec, queries, attended = self.spec, b.own["queries"], b.own["attended"]
        heads = by_head(queries[:, : spec.query_dims], spec.heads)
        self._attend(ops, b, heads, by_head(attended, spec.heads))
        if spec.gated:
            ops.gate(queries[:, spec.query_dims :], False, attended)
        ops.project(attended, (self._output, b.out))
        if spec.output_bias:
            ops.add_bias(self._output_bias, b.out)

    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        ops.attend_grouped(queries, self.state["kv"], b.batch, self.spec.scale, out, self._sinks)
