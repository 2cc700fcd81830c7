"""Multi-head latent attention (MLA). A cached row is the latent, then the rotated key."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np

from moeray.kernels.gpu.backend import AttentionKind, HeadShape
from moeray.kernels.matrix import packed_bytes
from moeray.kernels.ops import PAGE_TOKENS, LatentMatrices, Ops, Tensor
from moeray.workers.models.mixers.mixer import (
    Mixer,
    MixerBuffers,
    by_head,
    rotate_ends,
    unsupported_heads,
)
from moeray.workers.models.rope import rope_facts
from moeray.workers.models.weights import FLOAT_FORMATS, WeightSource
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


@dataclass(frozen=True)
class LatentSpec(MixerSpec):
    """A query head is its nope part, then its rope part."""

    heads: int
    query_rank: int  # 0 when one matrix makes the queries
    kv_rank: int
    nope_dims: int
    value_dims: int
    scale: float  # of the scores, with YaRN's share
    rope: Rope  # which may turn no values
    norm_eps: float = 1e-6

    # ik_llama.cpp's converter writes both forms.
    spare_tensors: ClassVar[Sequence[str]] = ("attn_kv_b",)

    @property
    def query_dims(self) -> int:
        return self.nope_dims + self.rope.dims

    @property
    def latent_dims(self) -> int:
        """With the rotated key."""
        return self.kv_rank + self.rope.dims

    @property
    def expanded_dims(self) -> int:
        """Every head's key, without its rope part, and value."""
        return self.heads * (self.nope_dims + self.value_dims)

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        heads, rank = self.heads, self.kv_rank
        tensors = {"attn_output": Weight(hidden, heads * self.value_dims)}
        if self.query_rank:
            tensors["attn_q_a"] = Weight(self.query_rank, hidden)
            tensors["attn_q_a_norm"] = Weight(1, self.query_rank)
            tensors["attn_q_b"] = Weight(heads * self.query_dims, self.query_rank)
        else:
            tensors["attn_q"] = Weight(heads * self.query_dims, hidden)
        tensors["attn_kv_a_mqa"] = Weight(self.latent_dims, hidden, "q8")
        tensors["attn_kv_a_norm"] = Weight(1, rank)
        if "attn_k_b" in found:
            tensors["attn_k_b"] = Weight(heads * rank, self.nope_dims, "q8")
            tensors["attn_v_b"] = Weight(heads * self.value_dims, rank, "q8")
        else:
            tensors["attn_kv_b"] = Weight(self.expanded_dims, rank, "q8")
        return tensors

    def buffers(self) -> dict[str, Buffer]:
        return {
            "query_latent": Buffer(self.query_rank),
            "queries": Buffer(self.heads * self.query_dims),
            "kv": Buffer(self.paged_arrays()["kv"].dims),
            "attended": Buffer(self.heads * self.value_dims),
        }

    def ropes(self) -> Sequence[Rope]:
        return (self.rope,) if self.rope.dims else ()

    def paged_arrays(self) -> dict[str, PagedArray]:
        key = RotatedKeys(self.kv_rank, self.latent_dims, self.rope.dims, self.rope)
        return {"kv": PagedArray(self.latent_dims, (key,))}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        attention = {
            "heads": self.heads,
            "query_rank": self.query_rank,
            "kv_rank": self.kv_rank,
            "nope_dims": self.nope_dims,
            "rope_dims": self.rope.dims,
            "value_dims": self.value_dims,
            "scale": self.scale,
        } | unless_default(norm_eps=(self.norm_eps, 1e-6))
        return {"attention": attention, "rope": rope_facts(self.rope)}

    def unsupported(self) -> str | None:
        return unsupported_heads(self.query_dims, self.value_dims, self.rope.dims)

    def operations(self, depth: int, expanded: bool = False) -> int:
        dims = self.query_dims + self.value_dims if expanded else self.latent_dims + self.kv_rank
        return 2 * depth * self.heads * dims

    def expanding_operations(self) -> int:
        return 2 * self.expanded_dims * self.kv_rank

    def matrix_bytes(self, name: str, stored: str, packed: str) -> int | None:
        if name != "attn_kv_b":
            return None
        heads, rank = self.heads, self.kv_rank
        absorb = packed_bytes(_absorb_format(stored, packed), heads * rank, self.nope_dims)
        return absorb + packed_bytes(packed, heads * self.value_dims, rank)

    def cpu_only_bytes(self) -> int:
        return packed_bytes("BF16", self.expanded_dims, self.kv_rank)

    def gpu_attention(self) -> AttentionKind:
        return HeadShape(self.heads, self.kv_rank, self.rope.dims)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        # Expanding takes its matrix, some keys, and a number for each query.
        keys = 4 * PAGE_TOKENS * (self.expanded_dims + self.latent_dims)
        expanding = self.expanded_dims * self.kv_rank + keys + 2 * step_tokens * self.heads
        return max(self._absorbed_bytes(step_tokens), 2 * expanding + self._absorbed_bytes(0))

    def _absorbed_bytes(self, tokens: int) -> int:
        """Queries and results in the latent's space. One token more leaves room to align them."""
        return 2 * (tokens + 1) * self.heads * (self.latent_dims + self.kv_rank)


Spec = TypeVar("Spec", bound=LatentSpec)


class LatentAttention(Mixer[Spec]):
    def __init__(self, spec: Spec, weights: WeightSource, state: Mapping[str, Tensor]) -> None:
        super().__init__(spec, state)
        if spec.query_rank:
            self._query_down = weights.matrix("attn_q_a")
            self._query_norm = weights.vector("attn_q_a_norm")
        self._query = weights.matrix("attn_q_b" if spec.query_rank else "attn_q")
        self._down = weights.matrix("attn_kv_a_mqa")
        self._norm = weights.vector("attn_kv_a_norm")
        self._up = weights.ops.place_latent(_up_projections(spec, weights))
        self._output = weights.matrix("attn_output")

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        spec = self.spec
        row, query_latent, query = (b.own[name] for name in ("kv", "query_latent", "queries"))
        first = (self._query_down, query_latent) if spec.query_rank else (self._query, query)
        ops.project(b.hidden, *[first] * queries, (self._down, row[:, : spec.latent_dims]))
        latent = row[:, : spec.kv_rank]
        ops.rms_norm(latent, self._norm, spec.norm_eps, latent)
        if spec.rope.dims:
            rotate_ends(ops, b, row[:, : spec.latent_dims], 1, spec.rope)
        if not queries:
            return
        if spec.query_rank:
            ops.rms_norm(query_latent, self._query_norm, spec.norm_eps, query_latent)
            ops.project(query_latent, (self._query, query))
        if spec.rope.dims:
            rotate_ends(ops, b, query, spec.heads, spec.rope)

    def mix(self, ops: Ops, b: MixerBuffers) -> None:
        queries, out = (by_head(b.own[name], self.spec.heads) for name in ("queries", "attended"))
        self._attend(ops, b, queries, out)
        ops.project(b.own["attended"], (self._output, b.out))

    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        ops.attend_latent(queries, self._up, self.state["kv"], b.batch, self.spec.scale, out)


def _up_projections(spec: LatentSpec, weights: WeightSource) -> LatentMatrices:
    heads, rank, nope = spec.heads, spec.kv_rank, spec.nope_dims
    floats = partial(weights.floats, also_packed=True)
    if "attn_kv_b" in weights:
        both = floats("attn_kv_b").reshape(heads, -1, rank)
        keys = both[:, :nope].transpose(0, 2, 1).reshape(-1, nope)
        absorb = weights.pack(keys, _absorb_format(*weights.formats("attn_kv_b")))
        rows = np.arange(spec.expanded_dims).reshape(heads, -1)[:, nope:]
        value = weights.packed("attn_kv_b", rows.ravel())
    else:
        turned = floats("attn_k_b").reshape(heads, rank, nope).transpose(0, 2, 1)
        both = np.concatenate([turned, floats("attn_v_b").reshape(heads, -1, rank)], axis=1)
        absorb, value = weights.packed("attn_k_b"), weights.packed("attn_v_b")
    return LatentMatrices(heads, absorb, value, weights.pack(both.reshape(-1, rank), "BF16"))


def _absorb_format(stored: str, packed: str) -> str:
    """Quantized blocks cannot be transposed, and rounding them again would add error."""
    return packed if stored in FLOAT_FORMATS else "F16"
