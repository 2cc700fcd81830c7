"""Attention's softmax, taken a tile of keys at a time and split among programs.

A program has TILE_HEADS heads of one token that share their keys. Its grid is
(tokens, KV heads * head tiles, splits). Its `mass` and `total` are scaled by exp(-peak).
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeray.kernels.gpu.cached import tile_of
from moeray.kernels.gpu.primitives import dot, narrow

TILE_HEADS = tl.constexpr(16)
PROGRAMS = 512  # keys are split until there are about this many


@triton.jit
def own_heads(HEADS: tl.constexpr, KV_HEADS: tl.constexpr):
    """The KV head, the query heads, and which of those are not just repeated to fill the tile."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(1) % KV_HEADS
    member = tl.program_id(1) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    return kv_head, kv_head * GROUP + tl.minimum(member, GROUP - 1), member < GROUP


@triton.jit
def begin(sinks, head, TILE_DIMS: tl.constexpr):
    """The peak, mass and total before any key. Only the first split counts the sinks."""
    peak = tl.full((TILE_HEADS,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE_HEADS,), tl.float32)
    if sinks is not None:
        peak = tl.where(tl.program_id(2) == 0, tl.load(sinks + head), peak)
        mass += (tl.program_id(2) == 0).to(tl.float32)
    return peak, mass, tl.zeros((TILE_HEADS, TILE_DIMS), tl.float32)


@triton.jit
def accumulate(scores, values, peak, mass, total):
    """One more tile of keys."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    total = dot(narrow(shares, tl.bfloat16), values, total * decay[:, None])
    return higher, mass * decay + tl.sum(shares, 1), total


@triton.jit
def finish(
    peak, mass, total, head, real, partials, out, out_token, HEADS: tl.constexpr, DIMS: tl.constexpr
):  # fmt: skip
    """With `partials`, [tokens, HEADS, splits, DIMS + 1], each split leaves its own result there,
    followed by the logarithm of its softmax's denominator."""
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, total.shape[1])[None, :]
    mass = tl.maximum(mass, 1.0)  # less only in a split without keys
    total /= mass[:, None]
    inside = real[:, None] & (dim < DIMS)
    if partials is None:
        out += token * out_token + head[:, None] * DIMS + dim
        tl.store(out, narrow(total, out.dtype.element_ty), inside)
    else:
        partials += ((token * HEADS + head) * tl.num_programs(2) + tl.program_id(2)) * (DIMS + 1)
        tl.store(partials[:, None] + dim, total, inside)
        tl.store(partials + DIMS, peak + tl.log(mass), real)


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
class Splits:
    grid: tuple[int, int, int]
    partials: Tensor | None

    @classmethod
    def of(cls, out: Tensor, kv_heads: int, most: int, workspace: Tensor) -> "Splits":
        (tokens, heads, dims), partials = out.shape, workspace.view(torch.float32)
        tiles = kv_heads * triton.cdiv(heads // kv_heads, TILE_HEADS.value)
        room = len(partials) // (tokens * heads * (dims + 1))
        splits = max(min(PROGRAMS // (tokens * tiles), room, most), 1)
        return cls((tokens, tiles, splits), partials if splits > 1 else None)

    def merge(self, out: Tensor) -> None:
        if self.partials is not None:
            tokens, heads, dims = out.shape
            _merge[tokens, heads](
                self.partials, self.grid[2], out, out.stride(0), dims, tile_of(dims)
            )
