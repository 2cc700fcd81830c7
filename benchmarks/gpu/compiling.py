"""Filling the compilers' caches on all cores, since a part that is timed would compile on one.

The tests' own shapes of Triton kernels are left to the tests, which run in parallel anyway.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import make_model
from benchmarks.gpu import kernels
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.targets import verdict
from benchmarks.gpu.timing import each_alone
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.backend import HeadShape
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.ops import Batch
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.planning.planner import make_plan
from tests.gpu.launches import Launch, recording

# FlashInfer has a module for each of these sizes, whatever the count of heads.
HEADS = [Heads(8, 1, 512, 64, 1.0), *(Heads(8, 1, dims, None, 1.0) for dims in (64, 128, 256))]
_launches: list[Launch] = []  # which forked processes inherit, since they cannot be pickled


def compile_all(scale: Scale) -> Iterator[str]:
    with ProcessPoolExecutor(len(HEADS), multiprocessing.get_context("spawn")) as pool:
        modules = pool.map(_flashinfer, HEADS if scale.real else [])
        yield from each_alone(_triton(scale), modules)


def _flashinfer(heads: Heads) -> str:
    """As a worker's first step has it compiled."""
    maker = AttentionMaker(torch.device("cuda"), flashinfer=True)
    page = torch.zeros((1, 1), dtype=torch.int32, device="cuda")
    cache, batch = page.bfloat16(), Batch(page[0], page[0], page)
    maker.planned(heads, cache, batch, [(1, 1)], replayed=False)
    found = maker.backend(HeadShape(heads.count, heads.value_dims, heads.rope_dims), "bf16")
    size = f"{'Latents' if heads.latent else 'Heads'} of {heads.value_dims}"
    return verdict("compile", found.kernels == "flashinfer", f"{size}: {found}")


def _triton(scale: Scale) -> Iterator[str]:
    major, minor = torch.cuda.get_device_capability() if scale.real else (9, 0)
    with recording() as launches:
        _start_a_slice(scale)
        kernels.launch_products(scale)
    _launches[:] = launches.values() if scale.real else [*launches.values()][:2]
    gc.collect()  # the model, whose finalizers would wait for threads that a fork lacks
    cpus = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(cpus, multiprocessing.get_context("fork")) as pool:
        count = len([*pool.map(partial(_compile, 10 * major + minor), range(len(_launches)))])
    yield verdict("compile", True, f"{count} of {len(launches)} Triton kernels, on {cpus} CPUs.")


def _start_a_slice(scale: Scale) -> None:
    """With few experts, whose count matters to few kernels."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "v3-slice.gguf")
        make_model.write(str(path), "v3-slice", replace(scale.shape, experts=16))
        checkpoint, _ = open_checkpoint(path)
        sizes = {"max_context": scale.context, "hot_experts": 0, "available": sys.maxsize}
        plan = make_plan(checkpoint, [20 * 10**9], **sizes)
        load_model(checkpoint, plan, ThreadPool(sorted(os.sched_getaffinity(0))), None, ["cpu"])


def _compile(architecture: int, index: int) -> None:
    _launches[index].compiled(architecture)
