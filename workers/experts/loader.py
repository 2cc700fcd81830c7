"""Packing a worker's share of many experts, in the order of the files."""

import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import Matrix, Packing, pack_all
from moeray.workers.checkpoints.convoy import advise, drop_cached, stretches
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.weights import Progress
from moeray.workers.experts.packed import BIAS_NAMES
from moeray.workers.experts.parts import Part, ShardSlice, placed

BATCH_BYTES = 8 << 20
READ_AHEAD = 8  # batches that the disk fetches while earlier ones are packed
Expert: TypeAlias = list[Any]  # gate, up and down, and any biases
Held: TypeAlias = dict[tuple[int, int], Expert]  # by layer and id
Parts: TypeAlias = dict[tuple[int, int], list[Part]]  # the same
Batch: TypeAlias = list[tuple[Part, Matrix]]


@dataclass
class Loader:
    """It tells `passed` of each tensor that it is done with."""

    share: ShardSlice
    threads: ThreadPool
    progress: Progress | None = None
    passed: Callable[[StoredTensor], None] = drop_cached
    nbytes: int = 0  # of the checkpoint, so far

    def load(
        self,
        parts: Parts,
        places: Mapping[tuple[int, int], NDArray[np.uint8]],
        calls: Callable[[], int] = int,
    ) -> Held:
        """While the count of `calls` rises, packing takes at most half of the threads' time."""
        files = {path: at for at, path in enumerate(self.share.checkpoint.files)}
        held: Held = {}
        work: Batch = []
        for key, place in places.items():
            held[key] = placed(parts[key], place)
            work.extend(zip(parts[key], held[key], strict=True))
        work.sort(key=lambda each: (files[each[0].stored.path], each[0].stored.offset))
        batches = list(_batches(work))
        read = _read_ahead(batches)
        for batch in batches:
            packings, before, began = next(read), calls(), time.perf_counter()
            pack_all(packings, self.threads)
            packings.clear()  # which unmaps them
            if calls() != before:
                time.sleep(time.perf_counter() - began)
            for part, _ in batch:
                self.passed(part.stored)
            self.nbytes += (size := sum(part.stored_bytes for part, _ in batch))
            if self.progress:
                self.progress(size)
        return held

    def biases(
        self, keys: Iterable[tuple[int, int]]
    ) -> Iterator[tuple[tuple[int, int], NDArray[np.float32]]]:
        """Its slice of gate's and up's, if the model has them."""
        checkpoint, by_layer = self.share.checkpoint, {}
        for layer, expert in keys:
            names = [f"blk.{layer}.{name}" for name in BIAS_NAMES]
            if names[0] not in checkpoint.tensors:
                continue
            if layer not in by_layer:
                both = np.stack([checkpoint.tensors[name].floats() for name in names])
                by_layer[layer] = both.reshape(2, checkpoint.spec.routing.experts, -1)
            own = self.share.columns(layer, expert)
            yield (layer, expert), by_layer[layer][:, expert, own.start : own.stop].copy()


def _batches(work: Batch) -> Iterator[Batch]:
    first = size = 0
    for count, (part, _) in enumerate(work, 1):
        size += part.stored.nbytes
        if size >= BATCH_BYTES or count == len(work):
            yield work[first:count]
            first, size = count, 0


def _read_ahead(batches: list[Batch]) -> Iterator[list[Packing]]:
    """Readers wait for the disk and join scales to codes, so the pinned threads only pack."""
    with ThreadPoolExecutor(READ_AHEAD, "load") as readers:
        later = (readers.submit(_read, batch) for batch in batches)
        started = deque(islice(later, READ_AHEAD))
        while started:
            started.extend(islice(later, 1))
            yield started.popleft().result()


def _read(batch: Batch) -> list[Packing]:
    for run in stretches(part.stored for part, _ in batch):
        advise(run.path, run.start, run.stop - run.start, os.POSIX_FADV_WILLNEED)
    mapped = cache(lambda path: np.asarray(np.memmap(path, np.uint8, "r")))
    packings = []
    for part, matrix in batch:
        raw = part.raw(lambda path, offset, size: mapped(path)[offset : offset + size])
        raw[:, :: mmap.PAGESIZE].max(initial=0)
        packings.append(Packing(part.stored.format, raw, part.first_column, matrix))
    return packings
