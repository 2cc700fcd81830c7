"""The kinds of attention: each turns `hidden` into `attended`, and extends the KV cache."""

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.spec import GroupedAttention, LatentAttention, Rope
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

    def __call__(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        spec = self._spec
        if spec.query_rank:
            ops.project(b.hidden, (self._query_down, b.query_latent), (self._down, b.cached))
            ops.rms_norm(b.query_latent, self._query_norm, spec.norm_eps, b.query_latent)
            ops.project(b.query_latent, (self._query, b.queries))
        else:
            ops.project(b.hidden, (self._query, b.queries), (self._down, b.cached))
        latent, key = b.cached[:, : spec.kv_rank], b.cached[:, None, spec.kv_rank :]
        queries, out = by_head(b.queries, spec.heads), by_head(b.attended, spec.heads)
        ops.rms_norm(latent, self._norm, spec.norm_eps, latent)
        ops.rotate(queries[:, :, spec.nope_dims :], b.turns, self._adjacent)
        ops.rotate(key, b.turns, self._adjacent)
        ops.store(b.cached, b.batch, cache)
        ops.attend_latent(queries, self._up, cache, b.batch, spec.scale, out)


def load_attention(
    spec: GroupedAttention | LatentAttention, rope: Rope, weights: WeightLoader
) -> Grouped | Latent:
    if isinstance(spec, LatentAttention):
        return Latent(spec, rope, weights)
    return Grouped(spec, rope, weights)
