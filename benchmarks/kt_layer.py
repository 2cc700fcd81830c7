"""Eight of DeepSeek-V3's experts on our kernels and on KTransformers', from the same Q4_K bytes.

Its AMX backends round those weights again, to a type of their own. So each engine's error is given
too, against float32. Needs `pip install --no-deps kt-kernel`. The engines take turns, and the
machine should be idle.
"""

import argparse
import os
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
TOKENS = 1, 16, 32, 128  # each goes to every expert
TYPE = gguf.GGMLQuantizationType.Q4_K
BACKENDS = {"LLAMAFILE": "MOE", "AMXINT8": "AMXInt8_MOE", "AMXINT4": "AMXInt4_MOE"}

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


def theirs(backend: str, threads: int, *matrices: np.ndarray) -> Layer:
    """The matrices are Q4_K for the llamafile backend, and BF16 for the others."""
    queue = kt_kernel_ext.CPUInfer(threads)
    config = kt_kernel_ext.moe.MOEConfig(EXPERTS, EXPERTS, WIDTH, INNER)
    config.pool = queue.backend_
    config.m_block, config.group_min_len = 32, 10  # as its own loader sets them
    config.max_len = config.group_max_len = max(TOKENS)
    config.gate_proj, config.up_proj, config.down_proj = (m.ctypes.data for m in matrices)
    config.gate_type = config.up_type = config.down_type = TYPE.value
    config.hidden_type = gguf.GGMLQuantizationType.BF16.value
    moe, places = getattr(kt_kernel_ext.moe, BACKENDS[backend])(config), np.arange(EXPERTS)
    queue.submit(moe.load_weights_task(places.ctypes.data))
    queue.sync()

    def run(hidden: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count, out = np.array([len(hidden)], np.int32), np.empty_like(hidden)
        arrays = (array.ctypes.data for array in (ids, weights, hidden, out))
        queue.submit(moe.forward_task(count.ctypes.data, EXPERTS, *arrays, False))
        queue.sync()
        return out

    return run


def exact(hidden: np.ndarray, *stored: np.ndarray) -> np.ndarray:
    x = hidden.astype(np.float32)
    out = np.zeros_like(x)
    for expert in zip(*stored, strict=True):
        gate, up, down = (gguf.dequantize(matrix, TYPE) for matrix in expert)
        gates = x @ gate.T
        out += (gates / (1 + np.exp(-gates)) * (x @ up.T)) @ down.T
    return out


def as_bf16(experts: np.ndarray) -> np.ndarray:
    return np.stack([gguf.dequantize(each, TYPE).astype(ml_dtypes.bfloat16) for each in experts])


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
    cores = len(threads.cpus)
    layers = {"moeray": ours(threads, *stored), "LLAMAFILE": theirs("LLAMAFILE", cores, *stored)}
    if __cpu_variant__ == "amx":
        floats = [as_bf16(experts) for experts in stored]
        layers |= {name: theirs(name, cores, *floats) for name in ("AMXINT8", "AMXINT4")}
    print(f"moeray {threads.isa}; kt-kernel {__version__} {__cpu_variant__}: ms, and the error\n")
    print(f"| Tokens per expert | {' | '.join(layers)} |\n|---{'|---' * len(layers)}|")
    for tokens in TOKENS:
        hidden = random.standard_normal((tokens, WIDTH)).astype(ml_dtypes.bfloat16)
        ids = np.tile(np.arange(EXPERTS, dtype=np.int64), (tokens, 1))
        inputs, right = (hidden, ids, np.ones(ids.shape, np.float32)), exact(hidden, *stored)
        times = in_turns({layer: partial(seconds, layer, *inputs) for layer in layers.values()}, 7)
        cells = []
        for layer, each in times.items():
            error = np.linalg.norm(layer(*inputs) - right) / np.linalg.norm(right)
            cells.append(f"{1e3 * min(each):.1f} ({error:.1%})")
        print(f"| {tokens} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
