"""The checkpoint's tower as an engine uses it. Until an image comes, nothing of it is read."""

import os
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import Ops
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.engine.encoder import Work
from moeray.workers.engine.store.background import in_background
from moeray.workers.engine.store.fingerprint import tower_identity
from moeray.workers.models.shortlist import Floats
from moeray.workers.vision.tiles import most_tile_tokens
from moeray.workers.vision.tower import Tower


class LazyTower:
    """`select` makes the device of `ops` the thread's. Only a store needs `cache_dir`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        threads: ThreadPool,
        cache_dir: Path | None = None,
        select: Callable[[], None] = lambda: None,
    ) -> None:
        self._tower = Tower(checkpoint, ops, threads)
        self.most_tokens = most_tile_tokens(self._tower.spec)
        self._checkpoint, self._cache_dir, self._select = checkpoint, cache_dir, select
        self._identity, self._hashing = b"", threading.Lock()
        self._loaded = False

    def identity(self) -> bytes:
        with self._hashing:
            if self._cache_dir and not self._identity:
                self._identity = tower_identity(self._checkpoint, self._cache_dir)
        return self._identity

    def encode(self, pixels: bytes, width: int, height: int) -> Work[Floats]:
        if not self._loaded:  # so that the engine's thread never waits for a disk
            yield (reading := in_background("tower", self._read_through))
            reading.result()
        with closing(self._tower.encode(pixels, width, height)) as pieces:
            while True:
                self._select()
                try:
                    next(pieces)
                except StopIteration as end:
                    self._loaded = True
                    return end.value
                yield None

    def _read_through(self) -> None:
        stored = self._checkpoint.tower
        assert stored
        stored.require_unchanged()
        for tensor in stored.tensors.values():
            with tensor.path.open("rb", buffering=0) as file:
                os.pread(file.fileno(), tensor.extent, tensor.offset)
