"""Grouped attention over the groups of tokens that an indexer chooses, by their pooled keys."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from moeray.kernels.gpu.backend import AttentionKind
from moeray.kernels.ops import RING_ROWS, Ops, Tensor
from moeray.workers.models.mixers.grouped import GroupedAttention, GroupedSpec
from moeray.workers.models.mixers.mixer import MixerBuffers, by_head
from moeray.workers.models.mixers.sparse import index_scores_bytes, unsupported_index
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Facts, MixerSpec, PagedArray, Rope, SequenceArray, Weight

GROUP_SIZES = 2, 4, 8, 16


@dataclass(frozen=True)
class PooledIndexerSpec:
    heads: int
    dims: int
    group: int  # tokens
    top: int  # groups that a token attends to, besides its own unfinished one

    @property
    def most_positions(self) -> int:
        return (self.top + 1) * self.group - 1

    def facts(self) -> Facts:
        return {"pooled_indexer": [self.heads, self.dims, self.group, self.top]}

    def unsupported(self) -> str | None:
        if self.group not in GROUP_SIZES:
            return f"index keys for groups of {self.group} tokens"
        return unsupported_index(self.dims)

    def values_read(self, depth: int) -> int:
        return depth // self.group * self.dims if depth > self.most_positions else 0

    def operations(self, depth: int) -> int:
        return 2 * self.heads * self.values_read(depth)


@dataclass(frozen=True)
class PooledSpec(GroupedSpec):
    """A group's key is the mean of its tokens', normed, and turned by its first position."""

    indexer: PooledIndexerSpec = field(kw_only=True)

    joined_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        **GroupedSpec.joined_tensors,
        "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
    }

    def gpu_attention(self) -> AttentionKind:
        return "an indexer"

    @property
    def key_rope(self) -> Rope:
        """A key is made at its group's last token."""
        return replace(self.rope, lag=self.indexer.group - 1)

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        heads, dims = self.indexer.heads, self.indexer.dims
        return super().tensors(hidden, found) | {
            "indexer.q_proj": Weight(heads * dims, hidden, "q8"),
            "indexer.k_proj": Weight(dims, hidden, "q8"),
            "indexer.q_norm": Weight(1, dims),
            "indexer.k_norm": Weight(1, dims),
        }

    def buffers(self) -> dict[str, Buffer]:
        indexer = self.indexer
        return super().buffers() | {
            "index_queries": Buffer(indexer.heads * indexer.dims),
            "token_keys": Buffer(indexer.dims),
            "index": Buffer(indexer.dims),
            "chosen": Buffer(indexer.most_positions, "int32"),
        }

    def ropes(self) -> Sequence[Rope]:
        return self.rope, self.key_rope

    def paged_arrays(self) -> dict[str, PagedArray]:
        index = PagedArray(self.indexer.dims, tokens_per_row=self.indexer.group)
        return super().paged_arrays() | {"index": index}

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        """No group spans two pages."""
        return {"token_keys": SequenceArray(RING_ROWS, self.indexer.dims, saved_rows=0)}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        return super().facts(mixers) | self.indexer.facts()

    def unsupported(self) -> str | None:
        return self.indexer.unsupported() or super().unsupported()

    def operations(self, depth: int, expanded: bool = False) -> int:
        indexer = self.indexer
        return super().operations(min(depth, indexer.most_positions)) + indexer.operations(depth)

    def values_read(self, depth: int) -> int:
        attended = min(depth, self.indexer.most_positions)
        return attended * 2 * self.key_dims + self.indexer.values_read(depth)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        return max(super().gpu_scratch_bytes(step_tokens, context), index_scores_bytes(context))


class PooledAttention(GroupedAttention[PooledSpec]):
    def __init__(
        self, spec: PooledSpec, weights: WeightSource, state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(spec, weights, state)
        indexer = spec.indexer
        self._index_query, self._index_key = (weights.matrix(f"indexer.{n}_proj") for n in "qk")
        self._index_norms = [weights.vector(f"indexer.{n}_norm") for n in "qk"]
        self._mean = weights.constant(
            np.full((indexer.group, indexer.dims), 1 / indexer.group, "f")
        )

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        super().project(ops, b, queries)
        spec, own = self.spec, b.own
        products = (self._index_query, own["index_queries"]), (self._index_key, own["token_keys"])
        ops.project(b.hidden, *products)
        history = self.state["token_keys"]
        ops.convolve(own["token_keys"], self._mean, 1, False, history, b.batch, own["index"])
        parts = own["index_queries"], own["index"]
        for x, norm, rope in zip(parts, self._index_norms, spec.ropes(), strict=True):
            ops.rms_norm(x, norm, spec.norm_eps, x)
            heads = by_head(x, x.shape[1] // spec.indexer.dims)
            ops.rotate(heads[:, :, : rope.dims], b.cos_sin[rope], rope.adjacent_pairs)

    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        indexer, chosen = self.spec.indexer, b.own["chosen"]
        index_queries = by_head(b.own["index_queries"], indexer.heads)
        ops.choose(index_queries, None, self.state["index"], b.batch, chosen)
        cache = self.state["kv"]
        ops.attend_groups(queries, cache, b.batch, chosen, indexer.group, self.spec.scale, out)
