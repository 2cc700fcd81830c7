"""The kinds of attention.

`prepare` turns `hidden` into `queries` and `cached`. `prepare_keys` makes only the latter, along
with any other products of `hidden`. Once the cache has those rows, `attend` fills `attended`.
"""

from moeray.kernels.ops import Ops, Tensor, Weights
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.models.buffers import Buffers
from moeray.workers.spec import GroupedAttention, Indexer, LatentAttention, Rope


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], heads, -1)


class Grouped:
    def __init__(self, spec: GroupedAttention, rope: Rope, weights: WeightLoader) -> None:
        self._spec, self._rope = spec, rope
        self._matrices = [weights.matrix(f"attn_{part}") for part in "qkv"]
        self._biases = [weights.vector(f"attn_{part}.bias") for part in "qkv" if spec.bias]
        self._norms = [weights.vector(f"attn_{part}_norm") for part in "qk" if spec.norm]

    def prepare(self, ops: Ops, b: Buffers) -> None:
        self.prepare_keys(ops, b, (self._matrices[0], b.queries))
        self._finish(ops, b, 0, b.queries)

    def prepare_keys(self, ops: Ops, b: Buffers, *beside: tuple[Weights, Tensor]) -> None:
        half = self._spec.cached_dims // 2
        keys, values = b.cached[:, :half], b.cached[:, half:]
        ops.project(b.hidden, *beside, (self._matrices[1], keys), (self._matrices[2], values))
        self._finish(ops, b, 1, keys)
        if self._biases:
            ops.add_bias(self._biases[2], values)

    def attend(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        queries, out = by_head(b.queries, self._spec.heads), by_head(b.attended, self._spec.heads)
        ops.attend_grouped(queries, cache, b.batch, self._spec.scale, out)

    def _finish(self, ops: Ops, b: Buffers, part: int, x: Tensor) -> None:
        """Part 0 is the queries, and part 1 the keys."""
        if self._biases:
            ops.add_bias(self._biases[part], x)
        if self._norms:
            ops.rms_norm(x, self._norms[part], self._spec.norm_eps, x)
        heads = by_head(x, x.shape[1] // self._spec.query_dims)
        ops.rotate(heads[:, :, : self._rope.dims], b.turns, self._rope.adjacent_pairs)


class Chooser:
    """One layer's indexer."""

    def __init__(self, spec: Indexer, rope: Rope, weights: WeightLoader) -> None:
        self._spec, self._turned = spec, rope.dims
        self._query, self._key, self._weights = (
            weights.matrix(f"indexer.{part}") for part in ("attn_q_b", "attn_k", "proj")
        )
        self._norm = weights.vector("indexer.k_norm"), weights.vector("indexer.k_norm.bias")

    def prepare_key(self, ops: Ops, b: Buffers) -> None:
        """It ends the row that will be cached."""
        spec = self._spec
        key = b.cached[:, -spec.dims :]
        ops.project(b.hidden, (self._key, key), (self._weights, b.index_weights))
        ops.layer_norm(key, *self._norm, spec.norm_eps, key)
        ops.rotate(key[:, None, : self._turned], b.turns, spec.adjacent_pairs)

    def choose(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        queries = by_head(b.index_queries, self._spec.heads)
        ops.project(b.query_latent, (self._query, b.index_queries))
        ops.rotate(queries[:, :, : self._turned], b.turns, self._spec.adjacent_pairs)
        ops.choose(queries, b.index_weights, cache, b.batch, b.chosen)


class Latent:
    def __init__(self, spec: LatentAttention, rope: Rope, weights: WeightLoader) -> None:
        self._spec = spec
        self._adjacent = rope.adjacent_pairs
        if spec.query_rank:
            self._query_down = weights.matrix("attn_q_a")
            self._query_norm = weights.vector("attn_q_a_norm")
        self._query = weights.matrix("attn_q_b" if spec.query_rank else "attn_q")
        self._down = weights.matrix("attn_kv_a_mqa")
        self._norm = weights.vector("attn_kv_a_norm")
        self._up = weights.latent(spec)
        self._chooser = None
        if spec.indexer and weights.index in spec.indexer.layers:
            self._chooser = Chooser(spec.indexer, rope, weights)

    def prepare(self, ops: Ops, b: Buffers) -> None:
        spec = self._spec
        if spec.query_rank:
            self.prepare_keys(ops, b, (self._query_down, b.query_latent))
            ops.rms_norm(b.query_latent, self._query_norm, spec.norm_eps, b.query_latent)
            ops.project(b.query_latent, (self._query, b.queries))
        else:
            self.prepare_keys(ops, b, (self._query, b.queries))
        ops.rotate(by_head(b.queries, spec.heads)[:, :, spec.nope_dims :], b.turns, self._adjacent)

    def prepare_keys(self, ops: Ops, b: Buffers, *beside: tuple[Weights, Tensor]) -> None:
        spec = self._spec
        down = b.cached[:, : spec.latent_dims]
        ops.project(b.hidden, *beside, (self._down, down))
        latent, key = down[:, : spec.kv_rank], down[:, None, spec.kv_rank :]
        ops.rms_norm(latent, self._norm, spec.norm_eps, latent)
        ops.rotate(key, b.turns, self._adjacent)
        if self._chooser:
            self._chooser.prepare_key(ops, b)

    def attend(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        spec = self._spec
        queries, out = by_head(b.queries, spec.heads), by_head(b.attended, spec.heads)
        if self._chooser:
            self._chooser.choose(ops, b, cache)
        if spec.indexer:
            ops.attend_sparse(queries, self._up, cache, b.batch, b.chosen, spec.scale, out)
        else:
            ops.attend_latent(queries, self._up, cache, b.batch, spec.scale, out)


def load_attention(
    spec: GroupedAttention | LatentAttention, rope: Rope, weights: WeightLoader
) -> Grouped | Latent:
    if isinstance(spec, LatentAttention):
        return Latent(spec, rope, weights)
    return Grouped(spec, rope, weights)
