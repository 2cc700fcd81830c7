"""The kinds of attention: each turns `hidden` into `attended`, and extends the KV cache."""

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.spec import GroupedAttention, Indexer, LatentAttention, Rope
from moeray.workers.models.weights import WeightLoader


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], heads, -1)


class Grouped:
    def __init__(self, spec: GroupedAttention, rope: Rope, weights: WeightLoader) -> None:
        self._spec, self._rope = spec, rope
        self._matrices = [weights.matrix(f"attn_{part}") for part in "qkv"]
        self._biases = [weights.vector(f"attn_{part}.bias") for part in "qkv" if spec.bias]
        self._norms = [weights.vector(f"attn_{part}_norm") for part in "qk" if spec.norm]

    def __call__(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        spec, rope = self._spec, self._rope
        half = spec.cached_dims // 2
        parts = b.queries, b.cached[:, :half], b.cached[:, half:]
        ops.project(b.hidden, *zip(self._matrices, parts, strict=True))
        for bias, part in zip(self._biases, parts, strict=False):
            ops.add_bias(bias, part)
        for norm, part in zip(self._norms, parts, strict=False):
            ops.rms_norm(part, norm, spec.norm_eps, part)
        queries, keys = by_head(parts[0], spec.heads), by_head(parts[1], spec.kv_heads)
        for heads in (queries, keys):
            ops.rotate(heads[:, :, : rope.dims], b.turns, rope.adjacent_pairs)
        ops.store(b.cached, b.batch, cache)
        ops.attend_grouped(queries, cache, b.batch, spec.scale, by_head(b.attended, spec.heads))


class Chooser:
    """One layer's indexer."""

    def __init__(self, spec: Indexer, rope: Rope, weights: WeightLoader) -> None:
        self._spec, self._turned = spec, rope.dims
        self._query, self._key, self._weights = (
            weights.matrix(f"indexer.{part}") for part in ("attn_q_b", "attn_k", "proj")
        )
        self._norm = weights.vector("indexer.k_norm"), weights.vector("indexer.k_norm.bias")

    def prepare(self, ops: Ops, b: Buffers) -> None:
        """From `hidden` and `query_latent`. The key ends the row that will be cached."""
        spec = self._spec
        key = b.cached[:, -spec.dims :]
        ops.project(b.hidden, (self._key, key), (self._weights, b.index_weights))
        ops.project(b.query_latent, (self._query, b.index_queries))
        ops.layer_norm(key, *self._norm, spec.norm_eps, key)
        for heads in (by_head(b.index_queries, spec.heads), key[:, None]):
            ops.rotate(heads[:, :, : self._turned], b.turns, spec.adjacent_pairs)

    def choose(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        queries = by_head(b.index_queries, self._spec.heads)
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

    def __call__(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        spec = self._spec
        down = b.cached[:, : spec.latent_dims]
        if spec.query_rank:
            ops.project(b.hidden, (self._query_down, b.query_latent), (self._down, down))
            ops.rms_norm(b.query_latent, self._query_norm, spec.norm_eps, b.query_latent)
            ops.project(b.query_latent, (self._query, b.queries))
        else:
            ops.project(b.hidden, (self._query, b.queries), (self._down, down))
        latent, key = down[:, : spec.kv_rank], down[:, None, spec.kv_rank :]
        queries, out = by_head(b.queries, spec.heads), by_head(b.attended, spec.heads)
        ops.rms_norm(latent, self._norm, spec.norm_eps, latent)
        ops.rotate(queries[:, :, spec.nope_dims :], b.turns, self._adjacent)
        ops.rotate(key, b.turns, self._adjacent)
        if self._chooser:
            self._chooser.prepare(ops, b)
        ops.store(b.cached, b.batch, cache)
        if self._chooser:
            self._chooser.choose(ops, b, cache)
        if spec.indexer:
            ops.attend_chosen(queries, self._up, cache, b.batch, b.chosen, spec.scale, out)
        else:
            ops.attend_latent(queries, self._up, cache, b.batch, spec.scale, out)


def load_attention(
    spec: GroupedAttention | LatentAttention, rope: Rope, weights: WeightLoader
) -> Grouped | Latent:
    if isinstance(spec, LatentAttention):
        return Latent(spec, rope, weights)
    return Grouped(spec, rope, weights)
