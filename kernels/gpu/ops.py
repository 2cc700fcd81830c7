"""The `Ops` of a CUDA device. Under Triton's interpreter they also run on the CPU, for tests."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.activation import Activation
from moeray.kernels.gpu import products, routing, tokenwise
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.attention_ops import AttentionOps
from moeray.kernels.gpu.graphs import Graphs, Step
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.recurrent_ops import RecurrentOps
from moeray.kernels.gpu.scratch import Scratch
from moeray.kernels.gpu.shortlist import shortlist
from moeray.kernels.gpu.stack import VECTOR_TOKENS, LatentStacks, Stack, multiply
from moeray.kernels.gpu.staging import Staging
from moeray.kernels.matrix import Matrix
from moeray.kernels.ops import LatentMatrices, Router


def operand_type(tokens: int) -> torch.dtype:
    """What a product's input is kept in: the vector kernel gains nothing from rounding it."""
    return torch.float32 if tokens <= VECTOR_TOKENS else torch.bfloat16


def sleeping_event(device: torch.device) -> Any:
    return torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.cpu.Event()


class CudaOps(AttentionOps, RecurrentOps):
    """The calling thread's current CUDA device must be `device`."""

    on_host = False

    def __init__(
        self,
        device: torch.device,
        scratch_bytes: int,
        graph_tokens: int = GRAPH_TOKENS,
        flashinfer: bool = True,
    ) -> None:
        super().__init__(Scratch(scratch_bytes, device), AttentionMaker(device, flashinfer))
        self.device = device
        self.graphs = Graphs()
        self._graph_tokens = graph_tokens
        self._idle = sleeping_event(device)
        self._staging = Staging(device, sleeping_event(device))

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        source = self._staging.holding(values)
        if out.dtype == torch.bfloat16:
            source = source.view(out.dtype)
        if out.is_contiguous():
            out.copy_(source, non_blocking=True)
            return
        rows = self.scratch.nbytes // out[0].nbytes  # or torch would allocate a copy of it all
        for piece, target in zip(source.split(rows), out.split(rows), strict=True):
            [staged] = self.scratch.take(out.dtype, target.shape)
            target.copy_(staged.copy_(piece, non_blocking=True))

    def read(self, tensor: Tensor) -> NDArray[Any]:
        self.wait()
        host = self._staging.empty(tensor.shape, tensor.dtype).copy_(tensor)
        return (host.view(torch.uint16) if host.dtype == torch.bfloat16 else host).numpy()

    def shortlist(self, logits: Tensor, count: int, sharpness: NDArray[Any]) -> Tensor:
        staged = self._staging.holding(sharpness)
        return shortlist(logits, count, staged.to(self.device, non_blocking=True), self.scratch)

    def wait(self) -> None:
        """Asleep: the copy in `read` would spin, on a core that the expert workers need."""
        if self.device.type == "cuda":
            self._idle.record(torch.cuda.current_stream(self.device))
            self._idle.synchronize()

    def place(self, matrix: Matrix, groups: int = 1) -> Stack:
        return Stack.upload(matrix, self.device, groups)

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
        x = self._operand(x, *(matrix for matrix, _ in products))
        for matrix, out in products:
            multiply(matrix, x[:, None], out[:, None])

    def project_groups(self, x: Tensor, matrix: Stack, out: Tensor) -> None:
        multiply(matrix, self._operand(x, matrix), out)

    def mlp(
        self, x: Tensor, gate: Stack, up: Stack, down: Stack, activation: Activation, out: Tensor
    ) -> None:
        dtype = operand_type(len(x))
        rounded, inner = self.scratch.take(dtype, x.shape, (len(x), 1, gate.rows))
        if dtype != x.dtype:
            x = rounded.copy_(x)
        multiply(gate, x[:, None], inner)
        multiply(up, x[:, None], inner, activation)
        multiply(down, inner, out[:, None])

    def route(
        self, logits: Tensor, bias: Tensor, router: Router, ids: Tensor, weights: Tensor
    ) -> None:
        _route(logits, (bias, None, None), router, ids, weights)

    def route_by_token(
        self,
        logits: Tensor,
        table: Tensor,
        tokens: Tensor,
        router: Router,
        ids: Tensor,
        weights: Tensor,
    ) -> None:
        _route(logits, (None, table, tokens), router, ids, weights)

    def add_rows(self, table: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        tokens, dims = out.shape
        routing.add_rows[tokens, cdiv(dims, 1024)](
            table, table.stride(0), ids, weights, out, out.stride(0), ids.shape[1], dims, 1024
        )

    def defer(self, weights: Tensor, count: int, ids: Tensor, late: Tensor) -> None:
        tokens, active = ids.shape
        routing.defer[(tokens,)](weights, ids, late, count, active, padded(active), num_warps=1)

    def rotate(self, x: Tensor, cos_sin: Tensor, adjacent_pairs: bool) -> None:
        tokens, heads, dims = x.shape
        tile = min(padded(heads), 16)
        tokenwise.rotate[tokens, cdiv(heads, tile)](
            x, *x.stride()[:2], cos_sin, cos_sin.stride(0),
            heads, dims // 2, adjacent_pairs, tile, padded(dims // 2),
        )  # fmt: skip

    def _operand(self, x: Tensor, *matrices: Stack) -> Tensor:
        if len(x) <= VECTOR_TOKENS or any(matrix.layout.wide for matrix in matrices):
            return x
        return self.scratch.take(torch.bfloat16, x.shape)[0].copy_(x)


def _route(
    logits: Tensor, choice: tuple[Tensor | None, ...], router: Router, ids: Tensor, weights: Tensor
) -> None:
    size, active = logits.shape[1] // router.groups, ids.shape[1]
    routing.route[(len(logits),)](
        logits, logits.stride(0), *choice, ids, weights, float(router.scale),
        router.groups, size, router.kept_groups, router.group_best,
        active, router.scoring, router.normalize,
        padded(router.groups), padded(size), padded(active),
        num_warps=1,
    )  # fmt: skip
