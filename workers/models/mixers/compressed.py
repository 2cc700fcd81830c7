"""DeepSeek V4's attention: over a sliding window, and over a compressed row for each older group.

All heads share one row, which is both key and value. Rope turns its last values, so the result
is turned back.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeray.kernels.gpu.backend import AttentionKind
from moeray.kernels.ops import PAGE_TOKENS, CompressedRows, Ops, SlidingWindow, Tensor
from moeray.workers.models.mixers.compressor import Compressor, CompressorSpec
from moeray.workers.models.mixers.mixer import (
    Mixer,
    MixerBuffers,
    by_head,
    ring_array,
    rotate_ends,
    unsupported_heads,
)
from moeray.workers.models.mixers.row_indexer import RowIndexer, RowIndexerSpec
from moeray.workers.models.mixers.sparse import index_scores_bytes
from moeray.workers.models.rope import rope_facts
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Facts, MixerSpec, PagedArray, Rope, SequenceArray, Weight

MOST_HEAD_DIMS = 512


@dataclass(frozen=True)
class CompressedSpec(MixerSpec):
    heads: int
    dims: int
    query_rank: int
    output_groups: int
    output_rank: int  # of each group of heads
    window: int  # tokens, with the one that attends
    rope: Rope
    norm_eps: float
    normed_queries: bool  # each head, without weights
    group: int = 0  # tokens to a compressed row; 0 if it has only the window
    overlaps: bool = False  # as `CompressorSpec` has these two
    biased: bool = False
    source: int | None = None  # an earlier layer whose compressed rows and index keys it reads
    indexer: RowIndexerSpec | None = None  # without one, a token attends to every compressed row
    first: int = 0  # no later token sees those before this position

    @property
    def compressors(self) -> dict[str, CompressorSpec]:
        """By the array that each fills."""
        if not self.group or self.source is not None:
            return {}
        rows = CompressorSpec("attn_compressor", self.dims, self.group, self.overlaps, self.biased)
        if not (self.indexer and self.indexer.compresses):
            return {"compressed": rows}
        keys = replace(rows, name="indexer_compressor", dims=self.indexer.dims)
        return {"compressed": rows, "index": keys}

    @property
    def keys_from_rows(self) -> bool:
        return "index" in self.paged_arrays() and "index" not in self.compressors

    @property
    def row_rope(self) -> Rope:
        """A row is made at its group's last token, and turned by its first."""
        return replace(self.rope, lag=max(self.group - 1, 0))

    @property
    def output_rope(self) -> Rope:
        return replace(self.rope, backwards=True)

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        wide, low = self.heads * self.dims, self.output_groups * self.output_rank
        tensors = {
            "attn_q_a": Weight(self.query_rank, hidden),
            "attn_q_a_norm": Weight(1, self.query_rank),
            "attn_q_b": Weight(wide, self.query_rank),
            "attn_kv": Weight(self.dims, hidden, "q8"),
            "attn_kv_a_norm": Weight(1, self.dims),
            "attn_sinks": Weight(1, self.heads),
            "attn_output_a": Weight(low, wide // self.output_groups),
            "attn_output_b": Weight(hidden, low),
        }
        for compressor in self.compressors.values():
            tensors |= compressor.tensors(hidden)
        if indexer := self.indexer:
            tensors |= indexer.tensors(self.query_rank, hidden)
            if self.keys_from_rows:
                tensors["indexer.attn_k"] = Weight(indexer.dims, self.dims, "q8")
                tensors["indexer.k_norm"] = Weight(1, indexer.dims)
        return tensors

    def buffers(self) -> dict[str, Buffer]:
        buffers = {
            "query_latent": Buffer(self.query_rank),
            "queries": Buffer(self.heads * self.dims),  # and then what they have attended to
            "output_latent": Buffer(self.output_groups * self.output_rank),
            **dict.fromkeys(("kv", "compressed"), Buffer(self.dims)),
        }
        for part in (*self.compressors.values(), self.indexer):
            buffers |= part.buffers() if part else {}
        return buffers

    def ropes(self) -> Sequence[Rope]:
        return self.rope, self.row_rope, self.output_rope

    def paged_arrays(self) -> dict[str, PagedArray]:
        """A group that spans pages has its row in the last. The others have zeros."""
        if not self.compressors:
            return {}
        rows = PagedArray(self.dims, tokens_per_row=min(self.group, PAGE_TOKENS))
        keys = {"index": replace(rows, dims=self.indexer.dims)} if self.indexer else {}
        return {"compressed": rows} | keys

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        arrays = {"window": ring_array(self.window - 1, self.dims)}
        for compressor in self.compressors.values():
            arrays |= compressor.sequence_arrays()
        return arrays

    def gpu_attention(self) -> AttentionKind:
        return "a sliding window"

    def source_layer(self) -> int | None:
        return self.source

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        return {
            "heads": [self.heads, self.dims, self.query_rank, self.normed_queries],
            "output": [self.output_groups, self.output_rank],
            "window": [self.window, self.first],
            "compressed": [self.group, self.overlaps, self.biased, self.source],
            "indexer": self.indexer and self.indexer.facts(),
            "rope": rope_facts(self.rope),
            "norm_eps": self.norm_eps,
        }

    def unsupported(self) -> str | None:
        if self.dims > MOST_HEAD_DIMS:
            return f"heads of {self.dims} values"
        spans_pages = self.group % PAGE_TOKENS == 0 and not self.indexer
        if self.group and PAGE_TOKENS % self.group and not spans_pages:
            return f"compressed rows for groups of {self.group} tokens"
        indexer = self.indexer.unsupported() if self.indexer else None
        return indexer or unsupported_heads(self.dims, self.rope.dims, self.output_rank)

    def operations(self, depth: int, expanded: bool = False) -> int:
        rows, keys = self._read(depth)
        scoring = 2 * keys * self.indexer.heads if self.indexer else 0
        return 4 * self.heads * (rows + min(depth, self.window) * self.dims) + scoring

    def values_read(self, depth: int) -> int:
        return sum(self._read(depth))

    def matrix_bytes(self, name: str, stored: str, packed: str) -> int | None:
        sizes = {f"{c.name}_ape": 4 * c.group * c.width for c in self.compressors.values()}
        return sizes.get(name)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        rounded = 2 * (step_tokens + 1) * self.heads * self.dims  # the output projection's input
        return max(rounded, index_scores_bytes(context) if self.indexer else 0)

    def _read(self, depth: int) -> tuple[int, int]:
        """Values of compressed rows, and of index keys."""
        rows, indexer = depth // self.group if self.group else 0, self.indexer
        if not indexer:
            return rows * self.dims, 0
        return min(rows, indexer.top) * self.dims, indexer.scored(rows) * indexer.dims


class CompressedAttention(Mixer[CompressedSpec]):
    def __init__(
        self, spec: CompressedSpec, weights: WeightSource, state: Mapping[str, Tensor]
    ) -> None:
        super().__init__(spec, state)
        self._query_down, self._query_up, self._row, self._output_up = (
            weights.matrix(f"attn_{part}") for part in ("q_a", "q_b", "kv", "output_b")
        )
        self._output_down = weights.ops.place(weights.packed("attn_output_a"), spec.output_groups)
        self._query_norm, self._row_norm, self._sinks = (
            weights.vector(f"attn_{part}") for part in ("q_a_norm", "kv_a_norm", "sinks")
        )
        self._ones = weights.constant(np.ones(spec.dims, np.float32))
        self._compressors = {
            array: Compressor(own, weights, state, spec.norm_eps)
            for array, own in spec.compressors.items()
        }
        if spec.keys_from_rows:
            self._key = weights.matrix("indexer.attn_k")
            self._key_norm = weights.vector("indexer.k_norm")
        self._indexer = None
        if spec.indexer and not spec.indexer.shared:
            self._indexer = RowIndexer(spec.indexer, spec.rope, weights)

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        spec, row, latent, query = self.spec, b.own["kv"], b.own["query_latent"], b.own["queries"]
        products = [(self._row, row), *[(self._query_down, latent)] * queries]
        for part in (*self._compressors.values(), self._indexer):
            products += part.products(b) if part else []
        ops.project(b.hidden, *products)
        ops.rms_norm(row, self._row_norm, spec.norm_eps, row)
        rotate_ends(ops, b, row, 1, spec.rope)
        self._compress(ops, b)
        if not queries:
            return self._remember(ops, b)
        ops.rms_norm(latent, self._query_norm, spec.norm_eps, latent)
        ops.project(latent, (self._query_up, query))
        if spec.normed_queries:
            ops.rms_norm(query, self._ones, spec.norm_eps, query)
        rotate_ends(ops, b, query, spec.heads, spec.rope)

    def mix(self, ops: Ops, b: MixerBuffers) -> None:
        spec, x, low = self.spec, b.own["queries"], b.own["output_latent"]
        if self._indexer:
            self._indexer.choose(ops, b, self.state["index"])
        window = SlidingWindow(b.own["kv"], self.state["window"], spec.window, spec.first)
        older = None
        if spec.group:
            older = CompressedRows(self.state["compressed"], spec.group, b.own.get("chosen"))
        heads = by_head(x, spec.heads)
        ops.attend_window(heads, window, b.batch, self._sinks, spec.dims**-0.5, heads, older)
        self._remember(ops, b)
        rotate_ends(ops, b, x, spec.heads, spec.output_rope)
        groups = spec.output_groups
        ops.project_groups(by_head(x, groups), self._output_down, by_head(low, groups))
        ops.project(low, (self._output_up, b.out))

    def _compress(self, ops: Ops, b: MixerBuffers) -> None:
        spec = self.spec
        for array, compressor in self._compressors.items():
            compressor.run(ops, b, b.own[array])
        if spec.keys_from_rows:
            ops.project(b.own["compressed"], (self._key, keys := b.own["index"]))
            ops.rms_norm(keys, self._key_norm, spec.norm_eps, keys)
        for array in spec.paged_arrays():
            rotate_ends(ops, b, b.own[array], 1, spec.row_rope)

    def _remember(self, ops: Ops, b: MixerBuffers) -> None:
        """After the step's tokens have attended, since a long step overwrites what they read."""
        ops.remember(b.own["kv"], self.spec.window - 1, self.state["window"], b.batch)
