"""MLA over the positions that an indexer chooses. A cached row is MLA's, then the indexer's key."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from moeray.kernels.gpu.backend import AttentionKind
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.mixers.latent import LatentAttention, LatentSpec
from moeray.workers.models.mixers.mixer import HEAD_STEP, MixerBuffers, by_head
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

MOST_INDEX_DIMS = 256
INDEXER_TENSORS = [f"indexer.{n}" for n in ("attn_q_b", "attn_k", "k_norm", "k_norm.bias", "proj")]


@dataclass(frozen=True)
class IndexerSpec:
    """Attention's rope turns the first values of its heads and of its key."""

    heads: int
    dims: int
    top: int  # positions that a token attends to
    adjacent_pairs: bool
    norm_eps: float = 1e-6


@dataclass(frozen=True)
class SparseSpec(LatentSpec):
    indexer: IndexerSpec = field(kw_only=True)
    shared: bool = False  # it has no indexer of its own, and takes the latest choice

    # Some files give the layers that share an unused copy.
    spare_tensors: ClassVar[Sequence[str]] = (*LatentSpec.spare_tensors, *INDEXER_TENSORS)

    def gpu_attention(self) -> AttentionKind:
        return "an indexer"

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        own = indexer_tensors(self.indexer.heads, self.indexer.dims, self.query_rank, hidden)
        return super().tensors(hidden, found) | ({} if self.shared else own)

    def buffers(self) -> dict[str, Buffer]:
        return super().buffers() | {
            "index_queries": Buffer(self.indexer.heads * self.indexer.dims),
            "index_weights": Buffer(self.indexer.heads),
            "chosen": Buffer(self.indexer.top, "int32", carried=True),
        }

    def paged_arrays(self) -> dict[str, PagedArray]:
        """Layers that share keep the room for a key too, so that all have one shape."""
        latent, end = super().paged_arrays()["kv"], self.latent_dims
        rope = replace(self.rope, adjacent_pairs=self.indexer.adjacent_pairs)
        key = RotatedKeys(end, end + rope.dims, rope.dims, rope)
        return {"kv": PagedArray(end + self.indexer.dims, (*latent.keys, key))}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        facts, indexer = super().facts(mixers), self.indexer
        facts["attention"]["indexer"] = {
            "heads": indexer.heads,
            "dims": indexer.dims,
            "top": indexer.top,
            "adjacent_pairs": indexer.adjacent_pairs,
            "layers": [at for at, mixer in enumerate(mixers) if not mixer.reads_earlier_layer()],
        } | unless_default(norm_eps=(indexer.norm_eps, 1e-6))
        return facts

    def unsupported(self) -> str | None:
        return unsupported_index(self.indexer.dims) or super().unsupported()

    def operations(self, depth: int, expanded: bool = False) -> int:
        indexer = self.indexer
        scored = 0 if self.shared or depth <= indexer.top else depth
        return (
            super().operations(min(depth, indexer.top)) + 2 * scored * indexer.heads * indexer.dims
        )

    def values_read(self, depth: int) -> int:
        keys = 0 if self.shared else depth * self.indexer.dims
        return min(depth, self.indexer.top) * self.latent_dims + keys

    def expanding_operations(self) -> int:
        return 0

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        return max(self._absorbed_bytes(step_tokens), index_scores_bytes(context))

    def reads_earlier_layer(self) -> bool:
        return self.shared


def indexer_tensors(heads: int, dims: int, query_rank: int, hidden: int) -> dict[str, Weight]:
    return {
        "indexer.attn_q_b": Weight(heads * dims, query_rank, "q8"),
        "indexer.attn_k": Weight(dims, hidden, "q8"),
        "indexer.k_norm": Weight(1, dims),
        "indexer.k_norm.bias": Weight(1, dims),
        "indexer.proj": Weight(heads, hidden, "exact"),
    }


def index_scores_bytes(context: int) -> int:
    """On a GPU: those of a decode step, with their counts."""
    return 4 * GRAPH_TOKENS * (context + 33_000)


def unsupported_index(dims: int) -> str | None:
    return f"index heads of {dims} values" if dims % HEAD_STEP or dims > MOST_INDEX_DIMS else None


class Indexer:
    def __init__(self, spec: IndexerSpec, rope: Rope, weights: WeightSource) -> None:
        self._spec, self._rope = spec, rope
        self._query, self._key, self._weights = (
            weights.matrix(f"indexer.{part}") for part in ("attn_q_b", "attn_k", "proj")
        )
        self._norm = weights.vector("indexer.k_norm"), weights.vector("indexer.k_norm.bias")

    def project_key(self, ops: Ops, b: MixerBuffers) -> None:
        spec = self._spec
        key = b.own["kv"][:, -spec.dims :]
        ops.project(b.hidden, (self._key, key), (self._weights, b.own["index_weights"]))
        ops.layer_norm(key, *self._norm, spec.norm_eps, key)
        ops.rotate(key[:, None, : self._rope.dims], b.cos_sin[self._rope], spec.adjacent_pairs)

    def choose(self, ops: Ops, b: MixerBuffers, cache: Tensor) -> None:
        queries = by_head(b.own["index_queries"], self._spec.heads)
        ops.project(b.own["query_latent"], (self._query, b.own["index_queries"]))
        ops.rotate(
            queries[:, :, : self._rope.dims], b.cos_sin[self._rope], self._spec.adjacent_pairs
        )
        ops.choose(queries, b.own["index_weights"], cache, b.batch, b.own["chosen"])


class SparseAttention(LatentAttention[SparseSpec]):
    def __init__(
        self, spec: SparseSpec, weights: WeightSource, state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(spec, weights, state)
        self._indexer = None if spec.shared else Indexer(spec.indexer, spec.rope, weights)

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        super().project(ops, b, queries)
        if self._indexer:
            self._indexer.project_key(ops, b)

    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        cache, chosen = self.state["kv"], b.own["chosen"]
        if self._indexer:
            self._indexer.choose(ops, b, cache)
        ops.attend_sparse(queries, self._up, cache, b.batch, chosen, 1, self.spec.scale, out)
