"""Measure one layer of DeepSeek-V3's experts in each weight format, with random weights.

The whole fused operation is timed, and the weights are far larger than any cache. Bandwidth
counts the checkpoint's bytes. The machine should be otherwise idle.
"""

import argparse
import os
from dataclasses import replace

import numpy as np

from benchmarks.turns import timed
from moeray.kernels import _native
from moeray.kernels.activation import SWIGLU
from moeray.kernels.ceilings import ceilings
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.isa import ISAS, sample_matrix
from moeray.kernels.matrix import FORMATS, TYPES, Matrix, allocate

WIDTH, INNER = 7168, 2048
WEIGHTS = 3 * WIDTH * INNER


def copied(matrix: Matrix) -> Matrix:
    panels = allocate(matrix.panels.nbytes).reshape(matrix.panels.shape)
    panels[:] = matrix.panels
    return replace(matrix, panels=panels)


def seconds_per_expert(
    threads: ThreadPool, shard: _native.Shard, experts: int, tokens: int
) -> float:
    x = np.random.default_rng(0).standard_normal((tokens, WIDTH), np.float32) / 1000
    ids = np.tile(np.arange(experts, dtype=np.int32), (tokens, 1))
    shares, out = np.ones(ids.shape, np.float32), np.empty_like(x)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        times.append(timed(shard.compute, threads, 0, x, ids, shares, out))
    return min(times) / experts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--isas", nargs="+", choices=ISAS, default=ISAS[:1])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128], help="per expert")
    parser.add_argument("--megabytes", type=int, default=200, help="of weights in the layer")
    parser.add_argument("--threads", type=int, help="default: every allowed CPU")
    args = parser.parse_args()

    each_isa = [
        ThreadPool(sorted(os.sched_getaffinity(0))[: args.threads], isa) for isa in args.isas
    ]
    for threads in each_isa:
        read, operations = ceilings(threads)
        print(f"{threads.isa}: {read / 1e9:.1f} GB/s read, {operations / 1e9:.0f} vector GOP/s")
    heads = [f"{'GB/s' if count == 1 else 'GOP/s'} at {count}" for count in args.tokens]
    print(f"\n| Format | ISA | {' | '.join(heads)} |\n|{'---|' * (len(heads) + 2)}")
    random = np.random.default_rng(0)
    for format in args.formats:
        stored = 2 * INNER * TYPES[format].row_bytes(WIDTH) + WIDTH * TYPES[format].row_bytes(INNER)
        experts = max(2, args.megabytes * 10**6 // stored)
        up, down = (
            sample_matrix(format, *shape, random) for shape in ((INNER, WIDTH), (WIDTH, INNER))
        )
        layer = [(copied(up), copied(up), copied(down)) for _ in range(experts)]
        shard = _native.Shard(WIDTH, {0: layer}, SWIGLU)
        for threads in each_isa:
            cells = []
            for tokens in args.tokens:
                rate = 1e-9 / seconds_per_expert(threads, shard, experts, tokens)
                cells.append(
                    f"{stored * rate:.1f}" if tokens == 1 else f"{2 * WEIGHTS * tokens * rate:.0f}"
                )
            print(f"| {format} | {threads.isa} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
