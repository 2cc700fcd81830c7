"""The `Ops` of a CUDA device. Under Triton's interpreter they also run on the CPU, for tests."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import gcd
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.gpu import cached, indexer, products, tokenwise
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.expanded import attend_expanded
from moeray.kernels.gpu.graphs import Graphs, Step
from moeray.kernels.gpu.limits import EXPAND_TOKENS, GRAPH_TOKENS
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.gpu.recurrent_ops import RecurrentOps
from moeray.kernels.gpu.scratch import Scratch
from moeray.kernels.gpu.stack import VECTOR_TOKENS, LatentStacks, Stack, multiply
from moeray.kernels.matrix import Matrix
from moeray.kernels.ops import PAGE_TOKENS, Batch, LatentMatrices, Router


def operand_type(tokens: int) -> torch.dtype:
    """What a product's input is kept in: the vector kernel gains nothing from rounding it."""
    return torch.float32 if tokens <= VECTOR_TOKENS else torch.bfloat16


def sleeping_event(device: torch.device) -> Any:
    return torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.cpu.Event()


class CudaOps(RecurrentOps):
    """The calling thread's current CUDA device must be `device`."""

    def __init__(
        self,
        device: torch.device,
        scratch_bytes: int,
        graph_tokens: int = GRAPH_TOKENS,
        flashinfer: bool = True,
    ) -> None:
        self.device = device
        self.scratch = Scratch(scratch_bytes, device)
        self.attention = AttentionMaker(device, flashinfer)
        self.graphs = Graphs()
        self._graph_tokens = graph_tokens
        self._step = Step((), replayed=False)
        self._idle = sleeping_event(device)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        source = torch.from_numpy(np.array(values))
        # A copy from pageable memory has taken its bytes by the time it returns.
        out.copy_(
            source.view(out.dtype) if out.dtype == torch.bfloat16 else source, non_blocking=True
        )

    def read(self, tensor: Tensor) -> NDArray[Any]:
        self.wait()
        tensor = tensor.cpu()
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def wait(self) -> None:
        """Asleep: the copy in `read` would spin, on a core that the expert workers need."""
        if self.device.type == "cuda":
            self._idle.record(torch.cuda.current_stream(self.device))
            self._idle.synchronize()

    def place(self, matrix: Matrix) -> Stack:
        return Stack.upload(matrix, self.device)

    def place_latent(self, matrices: LatentMatrices) -> LatentStacks:
        return LatentStacks(
            Stack.upload(matrices.absorb, self.device, matrices.heads),
            Stack.upload(matrices.value, self.device, matrices.heads),
        )

    def run(
        self, key: Hashable, lengths: Sequence[tuple[int, int]], work: Callable[[], None]
    ) -> None:
        decode = all(new == 1 for new, _ in lengths)
        self._step = Step(lengths, replayed=decode and len(lengths) <= self._graph_tokens)
        if self._step.replayed:
            self.graphs.run(key, self._step, work)
        else:
            work()

    def embed(self, table: Stack, tokens: Tensor, scale: float, out: Tensor) -> None:
        tile = gcd(table.columns, 128)
        products.embed[len(tokens), table.columns // tile](
            table.data, table.codebook, tokens, float(scale), out, out.stride(0),
            table.layout, table.columns, tile,
        )  # fmt: skip

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        out.add_(x, alpha=scale)

    def add_bias(self, bias: Tensor, out: Tensor) -> None:
        out.add_(bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        dims = len(weight)
        tokenwise.rms_norm[len(x), x.shape[1] // dims](
            x, x.stride(0), weight, float(eps), out, out.stride(0), dims, padded(dims),
            num_warps=16 if dims > 2048 else 4 if dims > 256 else 1,
        )  # fmt: skip

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        tokens, dims = x.shape
        tokenwise.layer_norm[(tokens,)](
            x, x.stride(0), weight, bias, float(eps), out, out.stride(0), dims, padded(dims)
        )

    def project(self, x: Tensor, *products: tuple[Stack, Tensor]) -> None:
        if len(x) > VECTOR_TOKENS and not any(matrix.layout.wide for matrix, _ in products):
            x = self.scratch.take(torch.bfloat16, x.shape)[0].copy_(x)
        for matrix, out in products:
            multiply(matrix, x[:, None], out[:, None])

    def mlp(self, x: Tensor, gate: Stack, up: Stack, down: Stack, out: Tensor) -> None:
        dtype = operand_type(len(x))
        rounded, inner = self.scratch.take(dtype, x.shape, (len(x), 1, gate.rows))
        if dtype != x.dtype:
            x = rounded.copy_(x)
        multiply(gate, x[:, None], inner)
        multiply(up, x[:, None], inner, gated=True)
        multiply(down, inner, out[:, None])

    def route(
        self, logits: Tensor, bias: Tensor, router: Router, ids: Tensor, weights: Tensor
    ) -> None:
        size, active = logits.shape[1] // router.groups, ids.shape[1]
        tokenwise.route[(len(logits),)](
            logits, logits.stride(0), bias, ids, weights, float(router.scale),
            router.groups, size, router.kept_groups, router.group_best,
            active, router.scoring == "sigmoid", router.normalize,
            padded(router.groups), padded(size), padded(active),
            num_warps=1,
        )  # fmt: skip

    def defer(self, weights: Tensor, count: int, ids: Tensor, late: Tensor) -> None:
        tokens, active = ids.shape
        tokenwise.defer[(tokens,)](weights, ids, late, count, active, padded(active), num_warps=1)

    def rotate(self, x: Tensor, cos_sin: Tensor, adjacent_pairs: bool) -> None:
        tokens, heads, dims = x.shape
        tile = min(padded(heads), 16)
        tokenwise.rotate[tokens, cdiv(heads, tile)](
            x, *x.stride()[:2], cos_sin, cos_sin.stride(0),
            heads, dims // 2, adjacent_pairs, tile, padded(dims // 2),
        )  # fmt: skip

    def store(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        tokens, dims = x.shape
        cached.store[(tokens,)](
            x, x.stride(0), batch.positions, batch.owners,
            batch.page_table, batch.page_table.stride(0), cache,
            dims, cache.stride(1), PAGE_TOKENS, cache.shape[1], cached.tile_of(dims),
        )  # fmt: skip

    def copy_pages(self, cache: Tensor, pages: Tensor, out: Tensor) -> None:
        self.gather(cache, pages, out)

    def attend_grouped(
        self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor
    ) -> None:
        with self._rounded(queries, cache, scale, out) as (heads, inner, result):
            self.attend(heads, inner, cache, batch, result)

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
            attention = OwnAttention(heads, batch, self.attention.workspace)
            attention.run(inner, cache, result, chosen, group)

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
        indexer.choose(self.scratch, queries, weights, cache, batch, chosen)

    def attend_sparse(
        self,
        queries: Tensor,
        up: LatentStacks,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        with self._absorbed(queries, up, scale, out) as (heads, inner, result):
            OwnAttention(heads, batch, self.attention.workspace).run(inner, cache, result, chosen)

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

    @contextmanager
    def _rounded(
        self, queries: Tensor, cache: Tensor, scale: float, out: Tensor
    ) -> Iterator[tuple[Heads, Tensor, Tensor]]:
        """Grouped queries in bfloat16, and room for such a result, which ends in `out`."""
        count, dims = queries.shape[1:]
        inner, result = self.scratch.take(torch.bfloat16, queries.shape, queries.shape)
        heads = Heads(count, cached.row_values(cache) // (2 * dims), dims, 0, float(scale))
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
