"""Paged attention in Triton, for where FlashInfer cannot serve."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu import cached
from moeray.kernels.gpu.primitives import dot, narrow
from moeray.kernels.ops import PAGE_TOKENS, Batch

TILE_HEADS = 16
PROGRAMS = 512  # keys are split until there are about this many


@dataclass(frozen=True)
class Heads:
    """Attention over cached rows. With `rope_dims` it is absorbed MLA: a row begins with one value,
    which with the rope part is its key. Otherwise it is every key head, then every value head."""

    count: int
    kv_count: int
    value_dims: int
    rope_dims: int
    scale: float


@triton.jit
def accumulate(scores, values, peak, mass, total):
    """One more tile of keys for a softmax, whose `mass` and `total` are scaled by exp(-peak)."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    total = dot(narrow(shares, tl.bfloat16), values, total * decay[:, None])
    return higher, mass * decay + tl.sum(shares, 1), total


@triton.jit
def _attend(
    queries, cache, positions, owners, page_table, table_row, chosen, chosen_token, top,
    partials, out, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIMS: tl.constexpr, ROPE: tl.constexpr,
    ROW: tl.constexpr, PAGE: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr, TILE_ROPE: tl.constexpr, CHOSEN_GROUP: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, KV heads * head tiles, splits).

    With `chosen`, [tokens, top], a token sees only those positions.
    With `partials`, [tokens, HEADS, splits, DIMS + 1], each split leaves its own result there,
    followed by the logarithm of its softmax's denominator.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    kv_head = tl.program_id(1) % KV_HEADS
    member = tl.program_id(1) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    head = token.to(tl.int64) * HEADS + kv_head * GROUP + tl.minimum(member, GROUP - 1)
    dim, turn = tl.arange(0, TILE_DIMS)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    queries += head[:, None] * (DIMS + ROPE)
    query = tl.load(queries + dim, dim < DIMS, 0.0)
    if ROPE:
        rotated = tl.load(queries + DIMS + turn, turn < ROPE, 0.0)

    length = tl.load(positions + token) + 1
    if chosen is not None:
        length = tl.minimum(length, top - (CHOSEN_GROUP - 1) + length % CHOSEN_GROUP)
    share = tl.cdiv(length, splits * TILE_KEYS) * TILE_KEYS
    page_table += tl.load(owners + token) * table_row
    peak = tl.full((TILE_HEADS,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE_HEADS,), tl.float32)
    total = tl.zeros((TILE_HEADS, TILE_DIMS), tl.float32)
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
            values = keys
        else:
            values = cached.read(rows, seen, (KV_HEADS + kv_head) * DIMS, DIMS, TILE_DIMS)
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        peak, mass, total = accumulate(scores, values, peak, mass, total)

    mass = tl.maximum(mass, 1.0)  # less only in a split without keys
    total /= mass[:, None]
    inside = (member < GROUP)[:, None] & (dim < DIMS)
    if partials is None:
        tl.store(out + head[:, None] * DIMS + dim, narrow(total, tl.bfloat16), inside)
    else:
        partials += (head * splits + split) * (DIMS + 1)
        tl.store(partials[:, None] + dim, total, inside)
        tl.store(partials + DIMS, peak + tl.log(mass), member < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(partials, splits, out, DIMS: tl.constexpr, TILE_DIMS: tl.constexpr):
    head, dim = tl.program_id(0), tl.arange(0, TILE_DIMS)
    partials += head * splits * (DIMS + 1)
    peak, mass = tl.load(partials + DIMS), 0.0  # the first split always has keys
    total = tl.zeros((TILE_DIMS,), tl.float32)
    for split in range(splits):
        part = partials + split * (DIMS + 1)
        level = tl.load(part + DIMS)
        higher = tl.maximum(peak, level)
        share, decay = tl.exp(level - higher), tl.exp(peak - higher)
        total = total * decay + share * tl.load(part + dim, dim < DIMS, 0.0)
        mass = mass * decay + share
        peak = higher
    tl.store(out + head * DIMS + dim, narrow(total / mass, tl.bfloat16), dim < DIMS)


class OwnAttention:
    def __init__(self, heads: Heads, batch: Batch, workspace: Tensor) -> None:
        self._heads = heads
        self._batch = batch
        self._partials = workspace.view(torch.float32)

    def plan(self, lengths: Sequence[tuple[int, int]]) -> None:
        """The kernel reads the lengths on the device."""

    def run(
        self,
        queries: Tensor,
        cache: Tensor,
        out: Tensor,
        chosen: Tensor | None = None,
        group: int = 1,
    ) -> None:
        heads, batch, tokens = self._heads, self._batch, len(queries)
        tiles = heads.kv_count * triton.cdiv(heads.count // heads.kv_count, TILE_HEADS)
        chosen_token, top = (0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])
        splits = min(
            PROGRAMS // (tokens * tiles),
            len(self._partials) // (tokens * heads.count * (heads.value_dims + 1)),
            batch.page_table.shape[1] if chosen is None else triton.cdiv(top, PAGE_TOKENS),
        )
        partials = self._partials if splits > 1 else None
        tile_dims = cached.tile_of(heads.value_dims)
        _attend[tokens, tiles, max(splits, 1)](
            queries, cache, batch.positions, batch.owners,
            batch.page_table, batch.page_table.stride(0), chosen, chosen_token, top,
            partials, out, heads.scale,
            heads.count, heads.kv_count, heads.value_dims, heads.rope_dims,
            cache.stride(1), PAGE_TOKENS, TILE_HEADS, 32 if tile_dims > 128 else 64,
            tile_dims, cached.tile_of(heads.rope_dims), group,
            num_stages=2,
        )  # fmt: skip
        if partials is not None:
            _merge[(tokens * heads.count,)](partials, splits, out, heads.value_dims, tile_dims)
