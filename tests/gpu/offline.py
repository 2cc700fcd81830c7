"""Compiles the kernels at real models' shapes for a GPU that is not there.

`python -m tests.gpu.offline 86 [FORMAT ...]` prints each kernel's shared memory on sm_86.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from moeray.kernels.activation import SWIGLU, Activation
from moeray.kernels.gpu import exchange
from moeray.kernels.gpu.expanded import attend_expanded
from moeray.kernels.gpu.experts import ExpertStacks, Parts, divide
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.gpu.stack import LatentStacks, Stack
from moeray.kernels.kv import row_bytes
from moeray.kernels.matrix import FORMATS
from moeray.kernels.ops import (
    Batch,
    Blocks,
    CompressedRows,
    DeltaInputs,
    DeltaState,
    SlidingWindow,
    StreamWeighing,
)
from moeray.workers.spec import Routing

WIDTH = 7168
FLUSHING = r"\b(fma|mul|add)[.\w]*\.ftz"
GROUPED = Heads(64, 8, 128, None, 0.1)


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


def cache_of(kv_dtype, dims, group=1):
    rows = torch.zeros((1, max(64 // group, 1), row_bytes(dims, kv_dtype)), dtype=torch.uint8)
    return rows.view(torch.bfloat16) if kv_dtype == "bf16" else rows


def stack_of(rows, columns, format="Q8_0", biases=None):
    data = torch.empty((16, 128), dtype=torch.uint8)
    return Stack(layout_of(format), rows, columns, data, biases)


def delta_state(by_channel):
    return DeltaState(*(torch.zeros(1, 64, n) for n in DeltaState.widths(128, by_channel).values()))


def launch_attention(ops, batch, kv_dtype):
    cache = partial(cache_of, kv_dtype)
    x, chosen = ops.zeros((1, 128, 576)), ops.zeros((1, 2048), "int32")
    rounded, latents, indexed = x.bfloat16(), cache(576), cache(704)
    ops.store(x[:, 0], batch, latents)
    for heads, rows in ((Heads(128, 1, 512, 64, 0.1), latents), (GROUPED, cache(2048))):
        ops.attention.planned(heads, rows, batch, [], replayed=False).run(rounded, rows, rounded)
    for nope, dims in ((192, 256), (128, 128))[kv_dtype == "q8" :]:  # GLM's and DeepSeek's
        up = LatentStacks(stack_of(512, nope), stack_of(dims, 512))
        queries, out = x[:, :16, : nope + 64], x[:, :16, :dims]
        attend_expanded(ops.scratch, queries, up, latents, chosen[0], 1, 0.1, out)
    ops.choose(x[:, :64, :128], x[:, 0], indexed, batch, chosen)
    ops.attend_sparse(queries, up, indexed, batch, chosen, 1, 0.1, out)


def launch_recurrent(ops):
    """At Flash-Next's sizes."""
    x, ids = ops.zeros((16, 10240)), ops.zeros((16, 2051), "int32")
    batch, heads = Batch(ids[0], ids[0], ids, ids[0], ids[0]), x.view(16, -1, 128)
    ops.convolve(x, x[:4], 3, True, ops.zeros((1, 32, 10240)), batch, x)
    inputs = DeltaInputs(heads[:, :16], heads, heads[:, :48], x, x, x, x, True)
    ops.delta_rule(inputs, delta_state(False), batch, x)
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


def step_of(ops, tokens, *shape):
    """Activations, rows of ids, and their batch."""
    ids = ops.zeros((tokens, 2048), "int32")
    own = ids.view(-1)[:tokens]
    return ops.zeros((tokens, *shape)), ids, Batch(own, own, ids, own, own)


def launch_compressed(ops):
    """DeepSeek V4's, with V4.1's blocks and groups of two."""
    for tokens, group, kv_dtype in ((128, 0, None), (1, 128, "bf16"), (128, 4, "q8")):
        x, ids, batch = step_of(ops, tokens, 64, 512)
        window, older = SlidingWindow(x[:, 0], ops.zeros((1, 143, 512)), 128), None
        if group:
            chosen = ids[:, :512] if group < 128 else None
            older = CompressedRows(cache_of(kv_dtype, 512, group), group, chosen)
            ops.store(x[:, 0], batch, older.cache)
        ops.attend_window(x, window, batch, x, 0.1, x, older)
    scoring = x[:, :, :128], x[:, 0], cache_of("bf16", 128), batch
    ops.choose_blocks(*scoring, Blocks(ids, 8))
    ops.choose_rows(*scoring, ids[:, :512], Blocks(ids, 8))
    ops.remember(window.rows, 127, window.ring, batch)
    for group, width, rows in ((2, 512, 32), (4, 1024, 32), (128, 512, 143)):
        history = ops.zeros((1, rows, 2 * width))
        ops.compress(history[:, 0], history[0, :group, :width], history, batch, x[:, 0])


def launch_streams(ops):
    """With V4's grouped products and its routing."""
    x, ids, _ = step_of(ops, 128, 8, 4096)
    streams, parts, weights = x[:, :4], x.view(128, -1, 1024)[:, :16], x[:, 0, :24]
    for tokens in (1, 128):
        ops.project_groups(parts[:tokens], stack_of(32, 1024, "F32"), parts[:tokens, :, :32])
    ops.project_groups(x, stack_of(1024, 4096), x[:, :, :1024])
    for count in (4, 24):
        how = StreamWeighing(x, x, 20, 1e-6, 1e-6)
        ops.weigh_streams(streams, parts[:, :, :32], how, weights[:, :count])
        ops.read_streams(streams, weights, weights[:, 8:count], x[:, 0])
    logits, routing = x[:, 0, :256], Routing(256, 6, "sqrtsoftplus", True, 1.5)
    ops.route(logits, x, routing, ids[:, :6], x)
    ops.route_by_token(logits, x, ids, routing, ids[:, :6], x)


def launch_gpt_oss(ops):
    x, ids, batch = step_of(ops, 32, 64, 64)
    hidden, ids = x.flatten(1)[:, :2880], ids[:, :4].contiguous()
    window = SlidingWindow(hidden[:, :1024], ops.zeros((1, 143, 1024)), 128)
    ops.attend_window(x, window, batch, x, 0.1, x)
    ops.attend_grouped(x, cache_of("bf16", 1024), batch, 0.1, x, x)
    ops.add_rows(hidden, ids, x, hidden)
    biased, plain = (stack_of(2880, 2880, "MXFP4", biases) for biases in (x, None))
    for tokens in (1, 32):
        parts = Parts(ops.scratch, hidden[:tokens], ids[:tokens], 128, 2880)
        parts.compute(ExpertStacks(biased, biased, plain, Activation(7, 1.702, 1)), ids, ids)


def launch_glm(ops):
    """GLM-5.3-Flash's."""
    x, ids, batch = step_of(ops, 1, 64, 256)
    heads, chosen = x.view(1, -1, 128)[:, :64], ops.zeros((1, 2051), "int32")
    inputs = DeltaInputs(heads, heads, heads, x, x, x, x, False, -5.0)
    ops.delta_rule(inputs, delta_state(True), batch, x)
    up, latents = LatentStacks(stack_of(512, 256), stack_of(256, 512)), cache_of("bf16", 512)
    ops.attend_sparse(x, up, latents, batch, chosen, 4, 0.1, x)
    ops.attend_latent(x, up, latents, batch, 0.1, x)
    attend_expanded(ops.scratch, x, up, latents, ids[0], 1, 0.1, x)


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
        parts.compute(ExpertStacks(*[square("Q4_K")] * 3, SWIGLU), ids[0], ids[0])
        parts.combine(x, x, ids)
    for kv_dtype in ("bf16", "q8"):
        launch_attention(ops, batch, kv_dtype)
    for launch in (launch_recurrent, launch_compressed, launch_streams, launch_gpt_oss, launch_glm):
        launch(ops)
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
