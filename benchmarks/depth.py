"""Decode and prefill against depth, in one process, on a pool of random values.

Models, modes and depths take turns, and each figure is a median. For sparse attention beside dense:

    python -m benchmarks.make_model v3.2-slice sparse.gguf --experts 16 --layers 1
    python -m benchmarks.make_model v3-slice dense.gguf --experts 16 --layers 1
    python -m benchmarks.depth sparse.gguf dense.gguf
"""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.turns import in_turns
from moeray.kernels import kv
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.support.oracle import random_tokens
from tests.support.running import make_threads

MODES = "default", "q8", "deterministic"  # the second is --kv-dtype q8


def filled(path: Path, context: int, mode: str) -> Decoder:
    capacity = Capacity(pages_for(context), context, kv_dtype="q8" if mode == "q8" else "bf16")
    threads = ThreadPool(make_threads().cpus, None, mode == "deterministic")
    model = load_model(open_checkpoint(path)[0], Plan(capacity), threads)
    page, rng = model.read_page(0), np.random.default_rng(0)
    for index in range(capacity.pages):  # each its own, or an indexer would choose alike in all
        for rows in page.values():
            kv.write_values(rng.standard_normal(kv.read_values(rows).shape, np.float32), rows)
        model.write_page(index, page)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:1])
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096, 16_384])
    parser.add_argument("--decode", type=int, default=8, help="steps")
    parser.add_argument("--prefill", type=int, default=256, help="tokens in a step, or 0 for none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    context = max(args.depths) + max(args.prefill, args.decode)
    models = {f"{p.stem}, {m}": filled(p, context, m) for p in args.models for m in args.modes}
    loaded = psutil.Process().memory_info().rss

    def milliseconds(model: Decoder, depth: int, step: int, steps: int) -> float:
        logits = int(step == 1)  # with any, a prompt would skip most of the last layer
        pages = range(model.capacity.pages)
        tokens, began = random_tokens(step * steps, 256), clock()
        for at in range(0, len(tokens), step):
            model.forward([Span(tokens[at : at + step], depth + at, pages, logits)])
        return 1e3 * (clock() - began) / len(tokens) / model.spec.layers

    print(f"| ms for a token and a layer | {' | '.join(models)} |\n|{'---|' * (1 + len(models))}")
    for work, step, steps in ("decode", 1, args.decode), ("prefill", args.prefill, 1):
        if not step * steps:
            continue
        works = {
            (depth, name): partial(milliseconds, model, depth, step, steps)
            for depth in args.depths
            for name, model in models.items()
        }
        times = in_turns(works, args.rounds)
        for depth in args.depths:
            cells = (f"{median(times[depth, name]):.2f}" for name in models)
            print(f"| {work} at {depth:,} | {' | '.join(cells)} |", flush=True)
    print(f"working memory: {(psutil.Process().memory_info().rss - loaded) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
