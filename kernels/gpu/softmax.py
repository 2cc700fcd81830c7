"""Attention's softmax, taken a tile of keys at a time and split among programs.

A program has queries that share their keys: some heads of one token, or a KV head's for several
tokens. Its grid is (tokens, KV heads * head tiles, splits). Its `mass` and `total` are scaled by
exp(-peak).
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu.cached import tile_of
from moeray.kernels.gpu.primitives import dot, narrow

PROGRAMS = 512  # keys are split until there are about this many


@triton.jit
def own_heads(HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE: tl.constexpr):
    """The KV head, the query heads, and which of those are not just repeated to fill the tile."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(1) % KV_HEADS
    member = tl.program_id(1) // KV_HEADS * TILE + tl.arange(0, TILE)
    return kv_head, kv_head * GROUP + tl.minimum(member, GROUP - 1), member < GROUP


@triton.jit
def begin(sinks, head, TILE_DIMS: tl.constexpr):
    """The peak, mass and total before any key. Only the first split counts the sinks."""
    peak = tl.full(head.shape, -1e30, tl.float32)  # finite, for a query that sees none of a tile
    mass = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak = tl.where(tl.program_id(2) == 0, tl.load(sinks + head), peak)
        mass += (tl.program_id(2) == 0).to(tl.float32)
    return peak, mass, tl.zeros((head.shape[0], TILE_DIMS), tl.float32)


@triton.jit
def accumulate(scores, values, peak, mass, total):
    """One more tile of keys."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    total = dot(narrow(shares, tl.bfloat16), values, total * decay[:, None])
    return higher, mass * decay + tl.sum(shares, 1), total


@triton.jit
def finish(
    peak, mass, total, token, head, real, partials, out, out_token,
    HEADS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Several splits each leave their result in `partials`, [tokens, HEADS, splits, DIMS + 1],
    followed by the logarithm of their softmax's denominator."""
    dim = tl.arange(0, total.shape[1])[None, :]
    mass = tl.maximum(mass, 1.0)  # less only in a split without keys
    total /= mass[:, None]
    inside = real[:, None] & (dim < DIMS)
    if tl.num_programs(2) == 1:  # not a constant, so that warming up compiles both ways
        results = out + (token * out_token + head * DIMS)[:, None] + dim
        tl.store(results, narrow(total, out.dtype.element_ty), inside)
    else:
        split = (token * HEADS + head) * tl.num_programs(2) + tl.program_id(2)
        own = partials + split * (DIMS + 1)
        tl.store(own[:, None] + dim, total, inside)
        tl.store(own + DIMS, peak + tl.log(mass), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(partials, splits, out, out_token, DIMS: tl.constexpr, TILE_DIMS: tl.constexpr):
    """The grid is (tokens, heads)."""
    token, head, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE_DIMS)
    partials += (token * tl.num_programs(1) + head) * splits * (DIMS + 1)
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
    out += token * out_token + head * DIMS + dim
    tl.store(out, narrow(total / mass, out.dtype.element_ty), dim < DIMS)


@dataclass(frozen=True)
class Tiles:
    """What one program takes at a time."""

    queries: int
    keys: int
    warps: int
    tokens: int = 1


@dataclass(frozen=True)
class Splits:
    grid: tuple[int, int, int]
    partials: Tensor

    @classmethod
    def of(cls, out: Tensor, kv_heads: int, tiles: Tiles, most: int, workspace: Tensor) -> "Splits":
        (tokens, heads, dims), partials = out.shape, workspace.view(torch.float32)
        across = kv_heads * triton.cdiv(heads // kv_heads, tiles.queries)
        room = len(partials) // (tokens * heads * (dims + 1))
        splits = max(min(PROGRAMS // (triton.cdiv(tokens, tiles.tokens) * across), room, most), 1)
        return cls((tokens, across, splits), partials)

    def merge(self, out: Tensor) -> None:
        if self.grid[2] > 1:
            tokens, heads, dims = out.shape
            _merge[tokens, heads](
                self.partials, self.grid[2], out, out.stride(0), dims, tile_of(dims)
            )
