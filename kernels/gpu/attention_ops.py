"""The operations of `CudaOps` for pages, attention and indexers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from moeray.kernels.gpu import cached, indexer
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.bidirectional import attend_all
from moeray.kernels.gpu.expanded import attend_expanded
from moeray.kernels.gpu.graphs import Step
from moeray.kernels.gpu.limits import EXPAND_TOKENS
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.gpu.scratch import Scratch
from moeray.kernels.gpu.stack import LatentStacks, multiply
from moeray.kernels.gpu.window import attend_window
from moeray.kernels.ops import PAGE_TOKENS, Batch, Blocks, CompressedRows, SlidingWindow


class AttentionOps:
    def __init__(self, scratch: Scratch, attention: AttentionMaker) -> None:
        self.scratch, self.attention = scratch, attention
        self._step = Step((), replayed=False)

    def store(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        tokens, dims = x.shape
        cached.store[(tokens,)](
            x, x.stride(0), batch.positions, batch.owners,
            batch.page_table, batch.page_table.stride(0), cache,
            dims, cache.shape[2], PAGE_TOKENS, cache.shape[1], cached.tile_of(dims),
        )  # fmt: skip

    def copy_pages(self, cache: Tensor, pages: Tensor, out: Tensor) -> None:
        torch.index_select(cache, 0, pages, out=out)

    def attend_grouped(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        with self._rounded(queries, cache, scale, out) as (heads, inner, result):
            if sinks is None:
                self.attend(heads, inner, cache, batch, result)
            else:
                self._own(heads, batch).run(inner, cache, result, sinks=sinks)

    def attend_all(
        self, queries: Tensor, cache: Tensor, length: int, scale: float, out: Tensor
    ) -> None:
        attend_all(queries, cache, length, scale, out)

    def attend_window(
        self,
        queries: Tensor,
        window: SlidingWindow,
        batch: Batch,
        sinks: Tensor | None,
        scale: float,
        out: Tensor,
        compressed: CompressedRows | None = None,
    ) -> None:
        workspace = self.attention.workspace
        attend_window(workspace, queries, window, batch, sinks, scale, out, compressed)

    def attend_groups(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        group: int,
        scale: float,
        out: Tensor,
    ) -> None:
        with self._rounded(queries, cache, scale, out) as (heads, inner, result):
            self._own(heads, batch).run(inner, cache, result, chosen, group)

    def attend_latent(
        self,
        queries: Tensor,
        up: LatentStacks,
        cache: Tensor,
        batch: Batch,
        scale: float,
        out: Tensor,
    ) -> None:
        lengths, stop = list(self._step.lengths), len(queries)
        while lengths and lengths[-1][0] >= EXPAND_TOKENS:  # the scheduler puts long spans last
            new, total = lengths.pop()
            own, pages = slice(stop - new, stop), batch.page_table[len(lengths)]
            attend_expanded(self.scratch, queries[own], up, cache, pages, total, scale, out[own])
            stop -= new
        if stop:
            with self._absorbed(queries[:stop], up, scale, out[:stop]) as (heads, inner, result):
                self.attend(heads, inner, cache, batch, result, lengths)

    def choose(
        self, queries: Tensor, weights: Tensor | None, cache: Tensor, batch: Batch, chosen: Tensor
    ) -> None:
        group = PAGE_TOKENS // cache.shape[1]
        indexer.choose(self.scratch, queries, weights, cache, batch, chosen, spread=group)

    def choose_rows(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        among: Blocks | None = None,
    ) -> None:
        indexer.choose(self.scratch, queries, weights, cache, batch, chosen, among=among)

    def choose_blocks(
        self, queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, blocks: Blocks
    ) -> None:
        scoring = queries, weights, cache, batch
        indexer.choose(self.scratch, *scoring, blocks.chosen, pool=blocks.size)

    def attend_sparse(
        self,
        queries: Tensor,
        up: LatentStacks,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        group: int,
        scale: float,
        out: Tensor,
    ) -> None:
        with self._absorbed(queries, up, scale, out) as (heads, inner, result):
            self._own(heads, batch).run(inner, cache, result, chosen, group)

    def attend(
        self,
        heads: Heads,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        lengths: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Attention itself, in bfloat16, inside `run`. `lengths` limits it to the first spans."""
        step = self._step
        if heads not in step.attentions:
            shape = heads, cache, batch, lengths or step.lengths
            step.attentions[heads] = self.attention.planned(*shape, step.replayed)
        step.attentions[heads].run(queries, cache, out)

    def _own(self, heads: Heads, batch: Batch) -> OwnAttention:
        return OwnAttention(heads, batch, self.attention.workspace)

    @contextmanager
    def _rounded(
        self, queries: Tensor, cache: Tensor, scale: float, out: Tensor
    ) -> Iterator[tuple[Heads, Tensor, Tensor]]:
        """Grouped queries in bfloat16, and room for such a result, which ends in `out`."""
        count, dims = queries.shape[1:]
        inner, result = self.scratch.take(torch.bfloat16, queries.shape, queries.shape)
        heads = Heads(count, cached.row_values(cache) // (2 * dims), dims, None, float(scale))
        yield heads, inner.copy_(queries), result
        out.copy_(result)

    @contextmanager
    def _absorbed(
        self, queries: Tensor, up: LatentStacks, scale: float, out: Tensor
    ) -> Iterator[tuple[Heads, Tensor, Tensor]]:
        """The queries in the latent's space, and room for the result there, which ends in `out`."""
        tokens, count, dims = queries.shape
        rank, nope = up.absorb.rows, up.absorb.columns
        inner, result = self.scratch.take(
            torch.bfloat16, (tokens, count, rank + dims - nope), (tokens, count, rank)
        )
        multiply(up.absorb, queries[:, :, :nope], inner[:, :, :rank])
        inner[:, :, rank:].copy_(queries[:, :, nope:])
        yield Heads(count, 1, rank, dims - nope, float(scale)), inner, result
        multiply(up.value, result, out)
