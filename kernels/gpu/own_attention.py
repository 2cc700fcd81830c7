"""Paged attention in Triton, for where FlashInfer cannot serve."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached, softmax
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.primitives import dot
from moeray.kernels.gpu.softmax import Splits, Tiles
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
def _own_tokens(owners, position, GROUP: tl.constexpr, TILE_QUERIES: tl.constexpr):
    """For each query, how far after the program's token its own is, and whether there is one."""
    TOKENS: tl.constexpr = TILE_QUERIES // GROUP
    token, later = tl.program_id(0), tl.arange(0, TILE_QUERIES) // GROUP
    inside = (position % TOKENS + later < TOKENS) & (token + later < tl.num_programs(0))
    real = tl.load(owners + token + later, inside, -1) == tl.load(owners + token)
    return tl.where(real, later, 0), real


@triton.jit
def _attend(
    queries, cache, positions, owners, page_table, table_row, chosen, chosen_token, top,
    sinks, partials, out, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIMS: tl.constexpr, ROPE: tl.constexpr,
    ROW: tl.constexpr, PAGE: tl.constexpr, LATENT: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr, TILE_ROPE: tl.constexpr, CHOSEN_GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_QUERIES: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """With `chosen`, [tokens, top], a token sees only those positions.

    A sequence's tokens are cut into tiles at the multiples of TILE_TOKENS. The program of a tile's
    first token serves all of it, so the host need not say where the sequences begin.
    """
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    position, owner = tl.load(positions + token), tl.load(owners + token)
    if TILE_TOKENS == 1:
        kv_head, head, real = softmax.own_heads(HEADS, KV_HEADS, TILE_QUERIES)
        length = position + 1
    else:
        if (position % TILE_TOKENS > 0) & (tl.load(owners + token - 1, token > 0, -1) == owner):
            return
        GROUP: tl.constexpr = HEADS // KV_HEADS
        later, real = _own_tokens(owners, position, GROUP, TILE_QUERIES)
        kv_head = tl.program_id(1)
        head = kv_head * GROUP + tl.arange(0, TILE_QUERIES) % GROUP
        token, position = token + later, position + later
        length = tl.max(position) + 1
    dim, turn = tl.arange(0, TILE_DIMS)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    queries += (token * HEADS + head)[:, None] * (DIMS + ROPE)
    query = tl.load(queries + dim, dim < DIMS, 0.0)
    if ROPE:
        rotated = tl.load(queries + DIMS + turn, turn < ROPE, 0.0)

    if chosen is not None:
        length = tl.minimum(length, top - (CHOSEN_GROUP - 1) + length % CHOSEN_GROUP)
    share = tl.cdiv(length, splits * TILE_KEYS) * TILE_KEYS
    page_table += owner * table_row
    scale *= cached.unit(cache)
    peak, mass, total = softmax.begin(sinks, head, TILE_DIMS)
    for first in range(split * share, tl.minimum(length, (split + 1) * share), TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        seen = key < length
        if chosen is None:
            rows = cached.find_run(cache, page_table, first, TILE_KEYS, ROW, PAGE)
        else:
            listed = tl.load(chosen + token * chosen_token + key, seen, 0)
            rows = cached.find(cache, page_table, listed, seen, ROW, PAGE)
        keys = cached.read(rows, seen, kv_head * DIMS, DIMS, TILE_DIMS, ALIGNED)
        scores = dot(query, tl.trans(keys), tl.zeros((TILE_QUERIES, TILE_KEYS), tl.float32))
        if ROPE:
            turned = cached.read(rows, seen, DIMS, ROPE, TILE_ROPE, ALIGNED)
            scores = dot(rotated, tl.trans(turned), scores)
        if LATENT:
            values = keys
        else:
            values = cached.read(rows, seen, (KV_HEADS + kv_head) * DIMS, DIMS, TILE_DIMS, ALIGNED)
        visible = seen[None, :] if TILE_TOKENS == 1 else key[None, :] <= position[:, None]
        scores = tl.where(visible, scores * scale, float("-inf"))
        peak, mass, total = softmax.accumulate(scores, values, peak, mass, total)
    total *= cached.unit(cache)
    softmax.finish(peak, mass, total, token, head, real, partials, out, HEADS * DIMS, HEADS, DIMS)


def _tiles(heads: Heads, prefill: bool, q8: bool) -> Tiles:
    """The largest that the registers hold. They fit in 99 KB of shared memory."""
    dims = heads.value_dims
    queries, keys = (128, 64) if dims <= 64 else (128, 32)
    if dims > 128:
        queries, keys = (32, 64) if q8 else (64, 32)
    if prefill and (tokens := queries // (heads.count // heads.kv_count)) > 1:
        return Tiles(queries, keys, 8, tokens)
    # Every warp repeats some of the softmax. With fewer, that pays for unpacking q8.
    return Tiles(16, 64 if dims <= 128 else 32, 2 if q8 and dims <= 256 else 4)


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
        dims, q8 = heads.value_dims, cache.dtype == torch.uint8
        prefill = len(queries) > GRAPH_TOKENS and chosen is None and not heads.latent
        tiles = _tiles(heads, prefill, q8)
        # Fetched ahead, q8 rows cross shared memory twice. Only several tokens repay that.
        stages = 1 if q8 and tiles.tokens == 1 else 2
        splits = Splits.of(out, heads.kv_count, tiles, pages, self._workspace)
        _attend[splits.grid](
            queries, cache, batch.positions, batch.owners,
            batch.page_table, batch.page_table.stride(0), chosen, chosen_token, top,
            sinks, splits.partials, out, heads.scale,
            heads.count, heads.kv_count, dims, rope,
            cache.stride(1), PAGE_TOKENS, heads.latent, tiles.keys,
            cached.tile_of(dims), cached.tile_of(rope), group, tiles.tokens, tiles.queries,
            cached.aligned(cache, dims),
            num_warps=tiles.warps, num_stages=stages,
        )  # fmt: skip
        splits.merge(out)
