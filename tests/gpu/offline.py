"""Compiles the kernels at DeepSeek-V3's shapes for a GPU that is not there.

`python -m tests.gpu.offline 86 [FORMAT ...]` prints each kernel's shared memory on sm_86.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moeray.kernels.gpu import exchange
from moeray.kernels.gpu.expanded import attend_expanded
from moeray.kernels.gpu.experts import ExpertStacks, Parts, divide
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.gpu.stack import LatentStacks, Stack
from moeray.kernels.kv import row_bytes
from moeray.kernels.matrix import FORMATS
from moeray.kernels.ops import Batch, DeltaInputs, DeltaState
from moeray.workers.spec import Routing

WIDTH = 7168
FLUSHING = r"\b(fma|mul|add)[.\w]*\.ftz"
GROUPED = Heads(64, 8, 128, 0, 0.1)


@contextmanager
def compiling_for(architecture: int) -> Iterator[list[CompiledKernel]]:
    """Inside, a launch compiles its kernel, adds it to the list, and runs nothing."""
    kernels: list[CompiledKernel] = []
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,  # Triton keeps kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    with mock.patch.object(JITFunction, "run", compile_only):
        yield kernels


def launch_attention(ops, batch, kv_dtype):
    def cache(dims):
        rows = ops.zeros((1, 64, row_bytes(dims, kv_dtype)), "uint8")
        return rows.view(torch.bfloat16) if kv_dtype == "bf16" else rows

    def heads_of(rows, columns):
        return Stack(layout_of("Q8_0"), rows, columns, torch.empty((16, 128), dtype=torch.uint8))

    x, chosen = ops.zeros((1, 128, 576)), ops.zeros((1, 2048), "int32")
    rounded, latents, indexed = x.bfloat16(), cache(576), cache(704)
    ops.store(x[:, 0], batch, latents)
    for heads, rows in ((Heads(128, 1, 512, 64, 0.1), latents), (GROUPED, cache(2048))):
        ops.attention.planned(heads, rows, batch, [], replayed=False).run(rounded, rows, rounded)
    for nope, dims in ((192, 256), (128, 128))[kv_dtype == "q8" :]:  # GLM's and DeepSeek's
        up = LatentStacks(heads_of(512, nope), heads_of(dims, 512))
        queries, out = x[:, :16, : nope + 64], x[:, :16, :dims]
        attend_expanded(ops.scratch, queries, up, latents, chosen[0], 1, 0.1, out)
    ops.choose(x[:, :64, :128], x[:, 0], indexed, batch, chosen)
    ops.attend_sparse(queries, up, indexed, batch, chosen, 0.1, out)


def launch_recurrent(ops):
    """At Flash-Next's sizes."""
    x, ids = ops.zeros((16, 10240)), ops.zeros((16, 2051), "int32")
    batch, heads = Batch(ids[0], ids[0], ids, ids[0], ids[0]), x.view(16, -1, 128)
    ops.convolve(x, x[:4], 3, True, x[None], batch, x)
    inputs = DeltaInputs(heads[:, :16], heads, heads[:, :48], x, x, x, x, True)
    ops.delta_rule(inputs, DeltaState(x, x, x), batch, x)
    streams = x.view(16, 4, -1)
    ops.gate(x, True, x)
    ops.gate_by_dot(x, x, streams[:, 0])
    ops.gate_by_match(streams, streams, x, streams)
    ops.add_to_streams(x, x, streams)
    index, cache = (ops.zeros((1, *shape), "bfloat16") for shape in ((16, 128), (64, 1024)))
    ops.store(heads[:, 0], batch, index)
    ops.choose(heads[:, :4], None, index, batch, ids)
    queries = x.view(16, -1, 256)[:, :24]
    ops.attend_groups(queries, cache, batch, ids, 4, 0.1, queries)


def launch_everything(formats):
    ops = CudaOps(torch.device("cpu"), 64 << 20, graph_tokens=0, flashinfer=False)
    x, ids = ops.zeros((256, WIDTH)), ops.zeros((256, 8), "int32")
    one, batch = x[:1], Batch(ids[0], ids[0], ids)

    def square(format):
        return Stack(layout_of(format), WIDTH, WIDTH, torch.empty((1, 128), dtype=torch.uint8))

    for format in formats:
        ops.project(one, (square(format), one))
        ops.project(x, (square(format), x))
    ops.embed(square("Q4_K"), ids[0], 1, x)
    ops.rms_norm(x, x[0], 1e-6, x)
    ops.rotate(x[:, None, :64], x, adjacent_pairs=True)
    ops.layer_norm(x[:, :128], x[0], x[0], 1e-6, x)
    ops.route(x[:, :256], x[0], Routing(256, 8, "sigmoid", True, 2.5, 8, 4, 2), ids, x)
    ops.defer(x, 3, ids, ids)
    divide(ids, ids[0], ids[0], ids)
    for tokens in (1, 32):
        parts = Parts(ops.scratch, x[:tokens], ids[:tokens], 256, WIDTH)
        parts.compute(ExpertStacks(*[square("Q4_K")] * 3), ids[0], ids[0])
        parts.combine(x, x, ids)
    for kv_dtype in ("bf16", "q8"):
        launch_attention(ops, batch, kv_dtype)
    launch_recurrent(ops)
    peers = torch.zeros(2, dtype=torch.int64)
    exchange.post[(1,)](peers, ids, 1, 1, 1, ids, x, x, 8, WIDTH, 256, 512, 1024, num_warps=16)
    exchange.collect[1, 1](peers, 1, ids, 1, x, WIDTH, 4096, 512, num_warps=1)


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as compiled:
        launch_everything(sys.argv[2:] or FORMATS)
    for kernel in compiled:  # the vector kernel reads weights as subnormal numbers
        assert kernel.name != "vector_product" or not re.search(FLUSHING, kernel.asm["ptx"])
    ordered = sorted(compiled, key=lambda kernel: kernel.metadata.shared)
    print(json.dumps({kernel.name: kernel.metadata.shared for kernel in ordered}))
