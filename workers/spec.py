"""Everything that tells one model from another, as data."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

HeadNorm: TypeAlias = Literal["each", "all"] | None  # an RMS norm of each head, or of all as one


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class Rope:
    dims: int
    theta: float
    adjacent_pairs: bool  # rotate (0, 1), (2, 3)...; otherwise (0, dims / 2), (1, dims / 2 + 1)...
    yarn: Yarn | None = None
    stretches: tuple[float, ...] = ()  # if any, each pair turns this many times more slowly


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: chooses the `top` positions that a token attends to.

    Rope turns the first values of its heads and of its key.
    """

    heads: int
    dims: int
    top: int
    adjacent_pairs: bool
    layers: tuple[int, ...]  # those that have one; each other layer uses the latest choice
    norm_eps: float = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention. A query head is its nope part, then its rope part."""

    heads: int
    query_rank: int  # 0 when one matrix makes the queries
    kv_rank: int
    nope_dims: int
    rope_dims: int
    value_dims: int
    scale: float  # of the scores, with YaRN's share
    norm_eps: float = 1e-6
    indexer: Indexer | None = None

    @property
    def query_dims(self) -> int:
        return self.nope_dims + self.rope_dims

    @property
    def latent_dims(self) -> int:
        """The latent, then the rotated key."""
        return self.kv_rank + self.rope_dims

    @property
    def cached_dims(self) -> int:
        """Per token and layer: those, then the indexer's key."""
        return self.latent_dims + (self.indexer.dims if self.indexer else 0)


@dataclass(frozen=True)
class GroupedAttention:
    """Rope turns the first values of a head, which may be all."""

    heads: int
    kv_heads: int
    query_dims: int
    scale: float
    bias: bool = False  # of queries, keys and values
    norm: HeadNorm = None  # of queries and keys, before rope
    norm_eps: float = 1e-6

    @property
    def value_dims(self) -> int:
        return self.query_dims

    @property
    def cached_dims(self) -> int:
        """Per token and layer: every key head, then every value head."""
        return 2 * self.kv_heads * self.query_dims


@dataclass(frozen=True)
class Routing:
    experts: int
    active: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool  # make the chosen weights sum to one, before `scale`
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group scores the sum of this many of its best experts
    deferred: int = 0  # of the active ones, this many lightest join the next layer's output


NO_ROUTING = Routing(0, 0, "softmax", normalize=False)  # where every layer is dense


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden: int
    layers: int
    dense_layers: int  # the leading layers, which have no routed experts
    max_context: int
    norm_eps: float
    attention: LatentAttention | GroupedAttention
    rope: Rope
    routing: Routing
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mtp: bool = False  # the last of `layers` only drafts: it is the multi-token prediction layer

    @property
    def main_layers(self) -> int:
        return self.layers - self.mtp

    @property
    def expert_layers(self) -> range:
        return range(self.dense_layers, self.layers)

    def defers(self, layer: int) -> bool:
        """The last layer has none after it for late experts to join."""
        return bool(self.routing.deferred) and self.dense_layers <= layer < self.main_layers - 1

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, LatentAttention) else None
