"""Measure the prefix cache's store in a new subfolder of FOLDER, which is then removed.

    transfer   saves a prefix of DeepSeek-V3's size, drops it from the page cache, and restores it
               through the engine, beside a plain read of the same files
    index      fills the store with tiny blocks, then times its start, a look-up and the scan

The cache service's Ray calls are not included.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from moeray.cluster.cache.store import DiskStore
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.blocks import Block
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.messages import Request
from moeray.workers.models.step import Capacity, Span

LAYERS, CACHED_DIMS = 61, 576
UNLIMITED = 1 << 60
CHAIN = 1563  # blocks in 100,000 tokens


class PagesOnly:
    """A model with DeepSeek-V3's KV pool, which computes nothing."""

    spec = SimpleNamespace(
        vocab_size=1, layers=LAYERS, attention=SimpleNamespace(cached_dims=CACHED_DIMS)
    )

    def __init__(self, tokens: int) -> None:
        pages = tokens // PAGE_TOKENS + 1
        self.capacity = Capacity(pages, pages * PAGE_TOKENS)
        self._cache = np.zeros((LAYERS, pages, PAGE_TOKENS, CACHED_DIMS), np.uint16)

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        return np.zeros((len(spans), 1), np.float32)

    def read_page(self, page: int) -> dict[str, np.ndarray]:
        return {"kv": self._cache[:, page].copy()}

    def write_page(self, page: int, arrays: dict[str, np.ndarray]) -> None:
        self._cache[:, page] = arrays["kv"]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def answer(folder: Path, tokens: int, restored: int) -> None:
    model: Any = PagesOnly(tokens)
    seed: Future[bytes] = Future()
    seed.set_result(b"")
    done = threading.Event()
    engine = Engine(model, lambda _: done.set(), store=DiskStore(folder, UNLIMITED), seed=seed)
    engine.submit(Request("", [0] * (tokens + 1), max_tokens=1))
    done.wait()
    engine.close(timeout=3600)
    if (found := engine.stats().restored_tokens) != restored:
        raise SystemExit(f"{found} tokens were restored, not {restored}. Is the disk full?")


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def transfer(folder: Path, tokens: int) -> None:
    tokens -= tokens % PAGE_TOKENS
    times = {"save": seconds(partial(answer, folder, tokens, restored=0))}
    files = sorted(folder.glob("*/*/*"), key=lambda path: path.stat().st_mtime_ns)
    size = sum(path.stat().st_size for path in files)
    drop_from_page_cache(files)
    times["plain read, cold"] = seconds(lambda: [len(path.read_bytes()) for path in files])
    drop_from_page_cache(files)
    for name in ("restore, cold", "restore, from the page cache"):
        times[name] = seconds(partial(answer, folder, tokens, restored=tokens))
    for name, taken in times.items():
        print(f"{name:<30}{tokens / taken:>9,.0f} tokens/s{size / taken / 1e9:>7.2f} GB/s")


def index(folder: Path, blocks: int) -> None:
    store = DiskStore(folder, UNLIMITED)
    for _ in range(-(-blocks // CHAIN)):
        keys = [os.urandom(32) for _ in range(CHAIN)]
        store.save([Block(key, up, {}) for key, up in zip(keys, [None, *keys], strict=False)])
    blocks, started = store.stats().blocks, time.perf_counter()
    store = DiskStore(folder, UNLIMITED)
    print(f"start with {blocks:,} blocks: {time.perf_counter() - started:.1f} s")
    look_up = partial(store.match, keys)
    print(f"look-up of 100,000 tokens, during the scan: {seconds(look_up) * 1e3:.0f} ms")
    while store.stats().blocks < blocks:
        time.sleep(0.1)
    print(f"scan, in the background: {time.perf_counter() - started:.0f} s")
    print(f"look-up of 100,000 tokens, after it: {seconds(look_up) * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=["transfer", "index"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=32_768, help="for transfer")
    parser.add_argument("--blocks", type=int, default=1_000_000, help="for index")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.work == "transfer":
            transfer(Path(folder), args.tokens)
        else:
            index(Path(folder), args.blocks)


if __name__ == "__main__":
    main()
