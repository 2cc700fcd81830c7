"""MLA over the groups of tokens that an indexer chooses, by keys that it has learned to pool."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from moeray.kernels.gpu.backend import AttentionKind
from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.mixers.latent import LatentAttention, LatentSpec
from moeray.workers.models.mixers.mixer import MixerBuffers, by_head, ring_array
from moeray.workers.models.mixers.pooled import PooledIndexerSpec
from moeray.workers.models.mixers.sparse import index_scores_bytes, indexer_tensors
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Facts, MixerSpec, PagedArray, SequenceArray, Weight

KEY_EPS = 1e-6
GATE, BIASES = "indexer_compressor_gate", "indexer_compressor_ape"


@dataclass(frozen=True)
class PooledLatentSpec(LatentSpec):
    """The indexer has no rope."""

    indexer: PooledIndexerSpec = field(kw_only=True)

    def gpu_attention(self) -> AttentionKind:
        return "an indexer"

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        heads, dims = self.indexer.heads, self.indexer.dims
        pooling = {
            GATE: Weight(dims, hidden, "q8"),
            BIASES: Weight(self.indexer.group, dims, "exact"),
        }
        own = indexer_tensors(heads, dims, self.query_rank, hidden) | pooling
        return super().tensors(hidden, found) | own

    def buffers(self) -> dict[str, Buffer]:
        indexer = self.indexer
        return super().buffers() | {
            "index_queries": Buffer(indexer.heads * indexer.dims),
            "index_weights": Buffer(indexer.heads),
            "token_keys": Buffer(2 * indexer.dims),  # then their gates
            "index": Buffer(indexer.dims),
            "chosen": Buffer(indexer.most_positions, "int32"),
        }

    def paged_arrays(self) -> dict[str, PagedArray]:
        index = PagedArray(self.indexer.dims, tokens_per_row=self.indexer.group)
        return super().paged_arrays() | {"index": index}

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        """No group spans two pages."""
        return {"token_keys": ring_array(self.indexer.group - 1, 2 * self.indexer.dims, lasting=0)}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        return super().facts(mixers) | self.indexer.facts()

    def unsupported(self) -> str | None:
        return self.indexer.unsupported() or super().unsupported()

    def operations(self, depth: int, expanded: bool = False) -> int:
        indexer = self.indexer
        return super().operations(min(depth, indexer.most_positions)) + indexer.operations(depth)

    def values_read(self, depth: int) -> int:
        attended = min(depth, self.indexer.most_positions)
        return attended * self.latent_dims + self.indexer.values_read(depth)

    def expanding_operations(self) -> int:
        return 0

    def matrix_bytes(self, name: str, stored: str, packed: str) -> int | None:
        if name == BIASES:
            return 4 * self.indexer.group * self.indexer.dims
        return super().matrix_bytes(name, stored, packed)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        return max(self._absorbed_bytes(step_tokens), index_scores_bytes(context))


class PooledLatentAttention(LatentAttention[PooledLatentSpec]):
    def __init__(
        self, spec: PooledLatentSpec, weights: WeightSource, state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(spec, weights, state)
        self._index_query = weights.matrix("indexer.attn_q_b")
        self._from_hidden = [weights.matrix(n) for n in ("indexer.attn_k", GATE, "indexer.proj")]
        self._key_norm = weights.vector("indexer.k_norm"), weights.vector("indexer.k_norm.bias")
        self._biases = weights.constant(weights.floats(BIASES))

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        super().project(ops, b, queries)
        own, dims = b.own, self.spec.indexer.dims
        keys, gates = own["token_keys"][:, :dims], own["token_keys"][:, dims:]
        outs = keys, gates, own["index_weights"]
        ops.project(b.hidden, *zip(self._from_hidden, outs, strict=True))
        ops.layer_norm(keys, *self._key_norm, KEY_EPS, keys)
        history = self.state["token_keys"]
        ops.compress(own["token_keys"], self._biases, history, b.batch, own["index"])

    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        spec, own, chosen = self.spec, b.own, b.own["chosen"]
        ops.project(own["query_latent"], (self._index_query, own["index_queries"]))
        index_queries = by_head(own["index_queries"], spec.indexer.heads)
        ops.choose(index_queries, own["index_weights"], self.state["index"], b.batch, chosen)
        cache, group = self.state["kv"], spec.indexer.group
        ops.attend_sparse(queries, self._up, cache, b.batch, chosen, group, spec.scale, out)
