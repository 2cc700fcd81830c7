"""Our logprob error against transformers, beside llama.cpp's where it reads the same file."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from tests.support.llama_cpp import LlamaCpp
from tests.support.models import GRANITE, Models
from tests.support.oracle import logprobs, random_tokens, real_logprobs, top5_errors
from tests.support.running import load, logits, make_threads

TOKENS, LONG_TOKENS = 384, 2048
BAR = 1.25
Case = tuple[Path, list[int], np.ndarray]  # a GGUF, tokens, and the logprobs of transformers


def granite(mixture: str, peer: LlamaCpp, work: Path) -> Case:
    folder, floats = resolve(GRANITE), work / "granite-BF16.gguf"
    if not floats.exists():
        peer.convert(folder, floats)
    if not (path := work / f"granite-{mixture}.gguf").exists():
        peer.quantize(floats, path, mixture)
    return path, *real_logprobs(folder, TOKENS)


def random_mla(mixture: str, peer: LlamaCpp, work: Path) -> Case:
    models = Models(work)
    path = peer.quantize(models.gguf("v3"), work / f"v3-{mixture}.gguf", mixture)
    tokens = random_tokens(TOKENS, 256)
    return path, tokens, logprobs(models.reference("v3"), tokens)


def random_mla_arithmetic(type: str, _: LlamaCpp, work: Path) -> Case:
    """transformers gets the file's own weights, so only the engines' arithmetic is left."""
    models, tokens = Models(work), random_tokens(TOKENS, 256)
    return models.gguf("v3", type=type), tokens, logprobs(models.reference("v3", type), tokens)


CASES: dict[str, Callable[[LlamaCpp, Path], Case]] = {
    "granite-Q4_K_M": partial(granite, "Q4_K_M"),
    "mla-Q8_0": partial(random_mla, "Q8_0"),
    "mla-Q4_K_M": partial(random_mla, "Q4_K_M"),
    "mla-Q4_K-arithmetic": partial(random_mla_arithmetic, "Q4_K"),
}


def compare(name: str, peer: LlamaCpp, work: Path) -> float:
    """Prints the median and 95th percentile errors, and returns our worst ratio to llama.cpp's."""
    path, tokens, expected = CASES[name](peer, work)
    model = load(open_checkpoint(path)[0], make_threads())
    runs = {
        "llama.cpp": peer.logprobs(path, tokens, expected.shape[1]),
        "prefill": logits(model, tokens),
        "decode": logits(model, tokens, 1),
    }
    errors = {run: np.percentile(top5_errors(expected, runs[run]), [50, 95]) for run in runs}
    ratio = max((errors[run] / errors["llama.cpp"]).max() for run in ("prefill", "decode"))
    cells = (f"{run} {median:.4f} / {p95:.3f}" for run, (median, p95) in errors.items())
    print(f"{name:20}", *cells, f"worst ratio {ratio:.2f}", sep="   ", flush=True)
    return ratio


def packed_at_load(_: Path) -> None:
    """Granite's safetensors, which llama.cpp does not read."""
    folder = resolve(GRANITE)
    tokens, expected = real_logprobs(folder, TOKENS)
    for quantize in (None, "q8", "q4"):
        found = logits(load(open_checkpoint(folder)[0], make_threads(), quantize=quantize), tokens)
        report(f"granite-{quantize or 'BF16'}", expected, found)


def kv_dtypes(work: Path) -> None:
    """With BF16 weights, and a context long enough for the cache's rounding to show."""
    models, tokens = Models(work), random_tokens(LONG_TOKENS, 256)
    cases = {
        "granite": (
            resolve(GRANITE),
            *real_logprobs(resolve(GRANITE), LONG_TOKENS, "specialnames"),
        ),
        "mla": (models.folder("v3"), tokens, logprobs(models.reference("v3"), tokens)),
    }
    for name, (path, tokens, expected) in cases.items():
        for kv_dtype in ("bf16", "q8"):
            capacity = Capacity(pages_for(LONG_TOKENS), LONG_TOKENS, 512, 1, 512, kv_dtype)
            model = load_model(open_checkpoint(path)[0], Plan(capacity), make_threads())
            report(f"{name}-kv-{kv_dtype}", expected, logits(model, tokens))


def report(name: str, expected: np.ndarray, found: np.ndarray) -> None:
    median, p95 = np.percentile(top5_errors(expected, found), [50, 95])
    print(f"{name:20}   prefill {median:.4f} / {p95:.3f}", flush=True)


ALONE = {"packed-at-load": packed_at_load, "kv-dtypes": kv_dtypes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="llama.cpp, with its programs in build/bin")
    parser.add_argument("work", type=Path, help="where the GGUFs are kept between runs")
    parser.add_argument("--cases", nargs="+", choices=[*ALONE, *CASES], default=[*ALONE, *CASES])
    args = parser.parse_args()
    peer, work = LlamaCpp(args.checkout), args.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    for name in filter(ALONE.__contains__, args.cases):
        ALONE[name](work)
    if over := [name for name in args.cases if name in CASES and compare(name, peer, work) > BAR]:
        sys.exit(f"More than {BAR} times llama.cpp's error: {', '.join(over)}")


if __name__ == "__main__":
    main()
