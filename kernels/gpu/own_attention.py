"""Paged attention in Triton, for where FlashInfer cannot serve."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached, softmax
from moeray.kernels.gpu.primitives import dot
from moeray.kernels.gpu.softmax import TILE_HEADS, Splits
from moeray.kernels.ops import PAGE_TOKENS, Batch


@dataclass(frozen=True)
class Heads:
    """Attention over cached rows. In absorbed MLA a row begins with one value, which with the rope
    part is its key. Otherwise it is every key head, then every value head."""

    count: int
    kv_count: int
    value_dims: int
    rope_dims: int | None  # MLA's, which may be 0
    scale: float

    @property
    def latent(self) -> bool:
        return self.rope_dims is not None


@triton.jit
def _attend(
    queries, cache, positions, owners, page_table, table_row, chosen, chosen_token, top,
    sinks, partials, out, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIMS: tl.constexpr, ROPE: tl.constexpr,
    ROW: tl.constexpr, PAGE: tl.constexpr, LATENT: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr, TILE_ROPE: tl.constexpr, CHOSEN_GROUP: tl.constexpr,
):  # fmt: skip
    """With `chosen`, [tokens, top], a token sees only those positions."""
    token, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    kv_head, head, real = softmax.own_heads(HEADS, KV_HEADS)
    dim, turn = tl.arange(0, TILE_DIMS)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    queries += (token.to(tl.int64) * HEADS + head[:, None]) * (DIMS + ROPE)
    query = tl.load(queries + dim, dim < DIMS, 0.0)
    if ROPE:
        rotated = tl.load(queries + DIMS + turn, turn < ROPE, 0.0)

    length = tl.load(positions + token) + 1
    if chosen is not None:
        length = tl.minimum(length, top - (CHOSEN_GROUP - 1) + length % CHOSEN_GROUP)
    share = tl.cdiv(length, splits * TILE_KEYS) * TILE_KEYS
    page_table += tl.load(owners + token) * table_row
    peak, mass, total = softmax.begin(sinks, head, TILE_DIMS)
    for first in range(split * share, tl.minimum(length, (split + 1) * share), TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        seen = key < length
        if chosen is not None:
            key = tl.load(chosen + token * chosen_token + key, seen, 0)
        rows = cached.find(cache, page_table, key, seen, ROW, PAGE)
        keys = cached.read(rows, seen, kv_head * DIMS, DIMS, TILE_DIMS)
        scores = dot(query, tl.trans(keys), tl.zeros((TILE_HEADS, TILE_KEYS), tl.float32))
        if ROPE:
            scores = dot(rotated, tl.trans(cached.read(rows, seen, DIMS, ROPE, TILE_ROPE)), scores)
        if LATENT:
            values = keys
        else:
            values = cached.read(rows, seen, (KV_HEADS + kv_head) * DIMS, DIMS, TILE_DIMS)
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        peak, mass, total = softmax.accumulate(scores, values, peak, mass, total)
    softmax.finish(peak, mass, total, head, real, partials, out, HEADS * DIMS, HEADS, DIMS)


class OwnAttention:
    def __init__(self, heads: Heads, batch: Batch, workspace: Tensor) -> None:
        self._heads = heads
        self._batch = batch
        self._workspace = workspace

    def plan(self, lengths: Sequence[tuple[int, int]]) -> None:
        """The kernel reads the lengths on the device."""

    def run(
        self,
        queries: Tensor,
        cache: Tensor,
        out: Tensor,
        chosen: Tensor | None = None,
        group: int = 1,
        sinks: Tensor | None = None,
    ) -> None:
        heads, batch, rope = self._heads, self._batch, self._heads.rope_dims or 0
        chosen_token, top = (0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])
        pages = batch.page_table.shape[1] if chosen is None else triton.cdiv(top, PAGE_TOKENS)
        splits = Splits.of(out, heads.kv_count, pages, self._workspace)
        tile_dims = cached.tile_of(heads.value_dims)
        _attend[splits.grid](
            queries, cache, batch.positions, batch.owners,
            batch.page_table, batch.page_table.stride(0), chosen, chosen_token, top,
            sinks, splits.partials, out, heads.scale,
            heads.count, heads.kv_count, heads.value_dims, rope,
            cache.stride(1), PAGE_TOKENS, heads.latent, 32 if tile_dims > 128 else 64,
            tile_dims, cached.tile_of(rope), group,
            num_stages=2,
        )  # fmt: skip
        splits.merge(out)
