"""Eight of DeepSeek-V3's experts on our kernels and on KTransformers', from the same Q4_K bytes.

Needs `pip install --no-deps kt-kernel`. The engines take turns, and the machine should be idle.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import gguf
import ml_dtypes
import numpy as np
from kt_kernel import __cpu_variant__, __version__, kt_kernel_ext

from benchmarks.make_model import random_tensor
from benchmarks.turns import in_turns, timed
from moeray.kernels import _native
from moeray.kernels.activation import SWIGLU
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import pack

WIDTH, INNER, EXPERTS = 7168, 2048, 8
TOKENS = 1, 16, 128  # each goes to every expert
TYPE = gguf.GGMLQuantizationType.Q4_K

Layer = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of hidden, ids and weights


def ours(threads: ThreadPool, gate: np.ndarray, up: np.ndarray, down: np.ndarray) -> Layer:
    experts = [
        (
            pack("Q4_K", g, WIDTH, threads),
            pack("Q4_K", u, WIDTH, threads),
            pack("Q4_K", d, INNER, threads),
        )
        for g, u, d in zip(gate, up, down, strict=True)
    ]
    shard = _native.Shard(WIDTH, {0: experts}, SWIGLU)

    def run(hidden: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        out = np.empty(hidden.shape, np.float32)
        shard.compute(threads, 0, hidden.astype(np.float32), ids.astype(np.int32), weights, out)
        return out

    return run


def theirs(threads: int, gate: np.ndarray, up: np.ndarray, down: np.ndarray) -> Layer:
    queue = kt_kernel_ext.CPUInfer(threads)
    config = kt_kernel_ext.moe.MOEConfig(EXPERTS, EXPERTS, WIDTH, INNER)
    config.pool = queue.backend_
    config.m_block, config.group_min_len = 32, 10  # as its own loader sets them
    config.max_len = config.group_max_len = max(TOKENS)
    config.gate_proj, config.up_proj, config.down_proj = (m.ctypes.data for m in (gate, up, down))
    config.gate_type = config.up_type = config.down_type = TYPE.value
    config.hidden_type = gguf.GGMLQuantizationType.BF16.value
    moe = kt_kernel_ext.moe.MOE(config)
    queue.submit(moe.load_weights_task())
    queue.sync()

    def run(hidden: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count, out = np.array([len(hidden)], np.int32), np.empty_like(hidden)
        arrays = (array.ctypes.data for array in (ids, weights, hidden, out))
        queue.submit(moe.forward_task(count.ctypes.data, EXPERTS, *arrays, False))
        queue.sync()
        return out

    return run


def seconds(layer: Layer, *inputs: np.ndarray) -> float:
    time.sleep(0.2)  # until the other engine's threads stop spinning
    layer(*inputs)
    return timed(layer, *inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="default: every allowed CPU")
    threads = ThreadPool(sorted(os.sched_getaffinity(0))[: parser.parse_args().threads])
    random = np.random.default_rng(0)
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    stored = [random_tensor("", (EXPERTS, *shape), TYPE, random) for shape in shapes]
    layers = ours(threads, *stored), theirs(len(threads.cpus), *stored)
    print(f"moeray {threads.isa}; kt-kernel {__version__} {__cpu_variant__}\n")
    print("| Tokens per expert | moeray, ms | kt-kernel, ms | Ratio |\n|---|---|---|---|")
    for tokens in TOKENS:
        hidden = random.standard_normal((tokens, WIDTH)).astype(ml_dtypes.bfloat16)
        ids = np.tile(np.arange(EXPERTS, dtype=np.int64), (tokens, 1))
        inputs = hidden, ids, np.ones(ids.shape, np.float32)
        a, b = (layer(*inputs).astype(np.float32) for layer in layers)
        if not np.linalg.norm(a - b) < 0.03 * np.linalg.norm(a):
            sys.exit(f"The engines disagree at {tokens} tokens.")
        times = in_turns({layer: partial(seconds, layer, *inputs) for layer in layers}, 7)
        a, b = (1e3 * min(each) for each in times.values())
        print(f"| {tokens} | {a:.1f} | {b:.1f} | {b / a:.2f} |", flush=True)


if __name__ == "__main__":
    main()
