"""Packing a worker's share of many experts, in the order of the files."""

import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.convoy import advise, drop_cached
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.weights import Progress
from moeray.workers.experts.packed import BIAS_NAMES
from moeray.workers.experts.parts import Part, ShardSlice

READ_AHEAD = 8  # matrices that the disk fetches while earlier ones are packed
Expert: TypeAlias = list[Any]  # gate, up and down, and any biases
Held: TypeAlias = dict[tuple[int, int], Expert]  # by layer and id


@dataclass
class Loader:
    """It tells `passed` of each tensor that it is done with."""

    share: ShardSlice
    threads: ThreadPool
    progress: Progress | None = None
    passed: Callable[[StoredTensor], None] = drop_cached
    nbytes: int = 0  # of the checkpoint, so far

    def load(
        self, places: Mapping[tuple[int, int], NDArray[np.uint8]], calls: Callable[[], int] = int
    ) -> Held:
        """While the count of `calls` rises, packing takes at most half of the threads' time."""
        files = {path: at for at, path in enumerate(self.share.checkpoint.files)}
        work = [
            (key, at, *each)
            for key, place in places.items()
            for at, each in enumerate(self.share.placed(*key, place))
        ]
        work.sort(key=lambda each: (files[each[2].stored.path], each[2].stored.offset))
        held: Held = {key: [None] * 3 for key in places}
        raws = _read_ahead([part for _, _, part, _ in work])
        for key, at, part, memory in work:
            raw, before, began = next(raws), calls(), time.perf_counter()
            held[key][at] = part.pack(raw, memory, self.threads)
            del raw  # which unmaps it
            if calls() != before:
                time.sleep(time.perf_counter() - began)
            self.passed(part.stored)
            self.nbytes += part.stored_bytes
            if self.progress:
                self.progress(part.stored_bytes)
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


def _read_ahead(parts: list[Part]) -> Iterator[NDArray[np.uint8]]:
    """Readers wait for the disk and join scales to codes, so the pinned threads only pack."""

    def read(part: Part) -> NDArray[np.uint8]:
        advise(part.stored.path, part.stored.offset, part.stored.extent, os.POSIX_FADV_WILLNEED)
        raw = part.raw()
        raw[:, :: mmap.PAGESIZE].max(initial=0)
        return raw

    with ThreadPoolExecutor(READ_AHEAD, "load") as readers:
        later = (readers.submit(read, part) for part in parts)
        started = deque(islice(later, READ_AHEAD))
        while started:
            started.extend(islice(later, 1))
            yield started.popleft().result()
