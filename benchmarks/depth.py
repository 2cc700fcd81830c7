"""Decode and prefill against depth, on a pool of random values. Models and depths take turns.

For sparse attention beside dense:

    benchmarks/make_model.py v3.2-slice sparse.gguf --experts 16 --layers 1
    benchmarks/make_model.py v3-slice dense.gguf --experts 16 --layers 1
    python -m benchmarks.depth sparse.gguf dense.gguf
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.modes import filled, rate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096, 16_384, 131_072])
    parser.add_argument("--decode", type=int, default=8, help="steps")
    parser.add_argument("--prefill", type=int, default=256, help="tokens in a step, or 0 for none")
    parser.add_argument("--kv-dtype", choices=["bf16", "q8"], default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    context = max(args.depths) + max(args.prefill, args.decode)
    models = [filled(path, context, args.kv_dtype, False) for path in args.models]
    loaded = psutil.Process().memory_info().rss
    print("ms for a token and a layer:", *(path.name for path in args.models))
    for work, step, steps in ("decode", 1, args.decode), ("prefill", args.prefill, 1):
        if not step * steps:
            continue
        runs = [
            [[rate(m, d, step, steps, clock) * m.spec.layers for m in models] for d in args.depths]
            for _ in range(args.rounds)
        ]
        for depth, times in zip(args.depths, 1000 / np.median(runs, axis=0), strict=True):
            print(f"{work} at {depth:,}:", *(f"{ms:.1f}" for ms in times), flush=True)
    print(f"working memory: {(psutil.Process().memory_info().rss - loaded) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
