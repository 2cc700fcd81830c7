"""A part of compressed attention: it chooses the compressed rows that a token attends to."""

from dataclasses import dataclass

from moeray.kernels.ops import PAGE_TOKENS, Blocks, Ops, Tensor, Weights
from moeray.workers.models.mixers.mixer import MixerBuffers, by_head, rotate_ends
from moeray.workers.models.mixers.sparse import unsupported_index
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Rope, Weight


@dataclass(frozen=True)
class Candidates:
    """One layer chooses blocks of rows, and later ones search only those."""

    blocks: int
    size: int
    chosen_here: bool


@dataclass(frozen=True)
class RowIndexerSpec:
    heads: int
    dims: int
    top: int
    compresses: bool  # its keys have a compressor of their own, and do not come from the rows
    shared: bool = False  # the layer takes the latest choice
    candidates: Candidates | None = None

    def tensors(self, query_rank: int, hidden: int) -> dict[str, Weight]:
        own = {
            "indexer.attn_q_b": Weight(self.heads * self.dims, query_rank, "q8"),
            "indexer.proj": Weight(self.heads, hidden, "exact"),
        }
        return {} if self.shared else own

    def buffers(self) -> dict[str, Buffer]:
        return {
            "index_queries": Buffer(self.heads * self.dims),
            "index_weights": Buffer(self.heads),
            "index": Buffer(self.dims),
            "chosen": Buffer(self.top, "int32", carried=True),
            "blocks": Buffer(
                self.candidates.blocks if self.candidates else 0, "int32", carried=True
            ),
        }

    def facts(self) -> list[int]:
        sizes = [self.heads, self.dims, self.top, self.compresses, self.shared]
        if among := self.candidates:
            sizes += [among.blocks, among.size, among.chosen_here]
        return sizes

    def unsupported(self) -> str | None:
        if (among := self.candidates) and (among.size == 1 or PAGE_TOKENS % among.size):
            return f"candidate blocks of {among.size} rows"
        if among and self.top > (among.blocks - 1) * among.size + 1:
            return f"fewer candidates than the {self.top} rows that a token chooses"
        return unsupported_index(self.dims)

    def scored(self, rows: int) -> int:
        """By a token that can see `rows`."""
        if self.shared or rows <= self.top:
            return 0
        if (among := self.candidates) and rows > among.blocks * among.size:
            return among.blocks * among.size + rows * among.chosen_here
        return rows


class RowIndexer:
    def __init__(self, spec: RowIndexerSpec, rope: Rope, weights: WeightSource) -> None:
        self._spec, self._rope = spec, rope
        self._query = weights.matrix("indexer.attn_q_b")
        self._weights = weights.matrix("indexer.proj")

    def products(self, b: MixerBuffers) -> list[tuple[Weights, Tensor]]:
        """From `hidden`. They come before `choose`."""
        return [(self._weights, b.own["index_weights"])]

    def choose(self, ops: Ops, b: MixerBuffers, keys: Tensor) -> None:
        spec, own = self._spec, b.own
        ops.project(own["query_latent"], (self._query, own["index_queries"]))
        rotate_ends(ops, b, own["index_queries"], spec.heads, self._rope)
        scoring = by_head(own["index_queries"], spec.heads), own["index_weights"], keys, b.batch
        among = None
        if candidates := spec.candidates:
            among = Blocks(own["blocks"], candidates.size)
            if candidates.chosen_here:
                ops.choose_blocks(*scoring, among)
                # Its own best rows lie in those blocks, unless there are too few.
                among = among if spec.top < candidates.blocks else None
        ops.choose_rows(*scoring, own["chosen"], among)
