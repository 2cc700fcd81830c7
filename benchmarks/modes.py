"""What --kv-dtype q8 and --deterministic cost, in one process, without HTTP.

speed    tokens per second and working memory at each depth, on a pool of random values
error    the logprobs of Granite and of a random MLA model, beside those of transformers
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from moeray.kernels import kv
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.support.models import GRANITE, Models
from tests.support.oracle import logprobs, random_tokens, real_logprobs, top5_errors
from tests.support.running import logits, make_threads

MODES: dict[str, tuple[kv.KvDtype, bool]] = {
    "default": ("bf16", False),
    "--kv-dtype q8": ("q8", False),
    "--deterministic": ("bf16", True),
}
CHUNK, DECODED, SCORED = 512, 16, 2048


def filled(path: Path, context: int, kv_dtype: kv.KvDtype, invariant: bool) -> Decoder:
    capacity = Capacity(pages_for(context), context, kv_dtype=kv_dtype)
    model = load_model(
        open_checkpoint(path)[0], Plan(capacity), ThreadPool(make_threads().cpus, None, invariant)
    )
    page, rng = model.read_page(0), np.random.default_rng(0)
    for index in range(capacity.pages):  # each its own, or an indexer would choose alike in all
        for rows in page.values():
            kv.write_values(rng.standard_normal(kv.read_values(rows).shape, np.float32), rows)
        model.write_page(index, page)
    return model


def rate(
    model: Decoder,
    depth: int,
    step: int,
    steps: int,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    tokens, started = random_tokens(step * steps, 256), clock()
    for at in range(0, len(tokens), step):
        model.forward([Span(tokens[at : at + step], depth + at, range(model.capacity.pages))])
    return len(tokens) / (clock() - started)


def speed(path: Path, depths: list[int], rounds: int) -> None:
    """The modes take turns, so that they share the machine's noise."""
    models = {name: filled(path, max(depths) + CHUNK, *mode) for name, mode in MODES.items()}
    loaded = psutil.Process().memory_info().rss
    for depth in depths:
        for work, shape in {"prefill": (CHUNK, 1), "decode": (1, DECODED)}.items():
            runs = [[rate(m, depth, *shape) for m in models.values()] for _ in range(rounds)]
            default, *others = map(statistics.median, zip(*runs, strict=True))
            ratios = (f"{n} {r / default:.2f}" for n, r in zip([*MODES][1:], others, strict=True))
            print(f"{work} at {depth:,}: {default:.1f} tokens/s", *ratios, sep="; ", flush=True)
        print(f"working memory: {(psutil.Process().memory_info().rss - loaded) / 1e6:.0f} MB")


def error() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models, tokens = Models(Path(folder)), random_tokens(SCORED, 256)
        cases = {
            "random V3": (models.folder("v3"), tokens, logprobs(models.reference("v3"), tokens)),
            "Granite": (resolve(GRANITE), *real_logprobs(resolve(GRANITE), SCORED, "specialnames")),
        }
        for name, (path, tokens, expected) in cases.items():
            for kv_dtype in ("bf16", "q8"):
                capacity = Capacity(pages_for(SCORED), SCORED, CHUNK, 1, CHUNK, kv_dtype)
                found = logits(
                    load_model(open_checkpoint(path)[0], Plan(capacity), make_threads()), tokens
                )
                median, p95 = np.percentile(top5_errors(expected, found), [50, 95])
                print(f"{name}, {len(tokens)} tokens, {kv_dtype}: {median:.4f} / {p95:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    works = parser.add_subparsers(dest="work", required=True)
    works.add_parser("error")
    timing = works.add_parser("speed")
    timing.add_argument("model", type=Path)
    timing.add_argument("--depths", nargs="+", type=int, default=[0, 16_384])
    timing.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.work == "speed":
        speed(args.model, args.depths, args.rounds)
    else:
        error()


if __name__ == "__main__":
    main()
