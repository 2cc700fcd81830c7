"""Writing blocks to a folder, within a size."""

import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.blockfile import DamagedBlock
from moeray.cluster.cache.index import Entry, Index
from moeray.cluster.cache.limit import Limit
from moeray.cluster.cache.names import Names
from moeray.cluster.cache.reader import BlockReader
from moeray.workers.engine.keys import snapshot_key
from moeray.workers.engine.store.blocks import Block
from moeray.workers.machine.private_files import PARTIAL_SUFFIX, write_private

SPARE_DISK_BYTES = 1 << 30  # the cache stops growing rather than take these
SNAPSHOT_SHARE = 0.5  # of the size, at most
RESCAN_SHARE = 0.1  # of the size: after writing this much, count what others have written
SCAN_WAIT_SECONDS = 2  # a longer scan goes on in the background
ABANDONED_SECONDS = 600  # a partial file this old has lost its writer
BLOCK_NAME = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class StoreStats:
    blocks: int
    bytes: int
    max_bytes: int
    evicted: int
    refused: int
    damaged: int
    error: str | None  # why the last save failed, if it did


class DiskStore(BlockReader):
    """A `BlockStore`, safe across threads and across processes that share the folder.

    The index serves eviction alone, so neither reads nor writes wait for it to be built.
    """

    def __init__(self, folder: Path, max_bytes: int | None = None) -> None:
        """Without `max_bytes`, the folder keeps the limit that it has."""
        super().__init__(folder)
        self.names = Names(folder)
        self.limit = Limit(folder, max_bytes)
        self._evicted = 0
        self._refused = 0
        self._error: str | None = None
        self._lock = threading.Lock()  # held to change the limit, the index or the next two
        self._index = Index()
        self._indexed = False  # until then, a parent could pass for a leaf
        self._written = 0  # bytes, since the last scan began
        self._start_scan()

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        """Skips a block whose parent is gone. Raises OSError if the disk refuses."""
        try:
            with self._lock:
                self.limit.refresh()
                self._index.pin(self.names.pinned_keys())
                refused = [b.key for b in blocks if self._wants(b) and not self._write(b)]
                self._refused += len(refused)
        except OSError as error:
            self._error = str(error)
            raise
        self._error = None
        stale = self._written > RESCAN_SHARE * self.limit.bytes or not self.limit.known
        if stale and not self._scanner.is_alive():
            self._start_scan()
        return refused

    def prune(self, keys: Sequence[bytes]) -> int:
        """Delete a chain from its end, with its snapshots, up to a block that another continues.

        Returns the bytes that they had.
        """
        freed = 0
        with self._lock:
            for page in reversed(keys):
                if not (self._indexed and self._index.is_leaf(page)):
                    break
                for key in (snapshot_key(page), page):
                    with suppress(FileNotFoundError):
                        size = os.stat(self._path(key)).st_size
                        os.unlink(self._path(key))
                        freed += size
                    self._index.remove(key)
        return freed

    def stats(self) -> StoreStats:
        index = self._index
        return StoreStats(
            len(index.entries),
            index.bytes,
            self.limit.bytes if self.limit.known else max(self.limit.bytes, index.bytes),
            self._evicted,
            self._refused,
            self.damaged,
            self._error,
        )

    def _wants(self, block: Block) -> bool:
        orphan = block.parent and not os.path.exists(self._path(block.parent))
        return not (orphan or os.path.exists(self._path(block.key)))

    def _write(self, block: Block) -> bool:
        """False if the pins and the block's own chain fill the cache."""
        parts, now = blockfile.encode(block), time.time_ns()
        size = sum(map(len, parts))
        self._index.remove(block.key)
        limit = min(self.limit.bytes, self._index.bytes + self._room_to_grow())
        if limit < size <= self.limit.bytes:
            raise OSError(errno.ENOSPC, "The disk is nearly full", str(self._root))
        self._index.put(block.key, Entry(block.parent, size, now, block.likely))
        try:
            self._trim(limit)
            if block.key not in self._index.entries:
                return False
            write_private(Path(self._path(block.key)), parts)
        except OSError:
            self._index.remove(block.key)
            raise
        self._touch(block.key, now)
        self._written += size
        return True

    def _room_to_grow(self) -> int:
        folder = next(folder for folder in (self._root, *self._root.parents) if folder.exists())
        return max(0, shutil.disk_usage(folder).free - SPARE_DISK_BYTES)

    def _trim(self, limit: int) -> None:
        index, sure = self._index, self._indexed and self.limit.known
        while sure and index.snapshot_bytes > SNAPSHOT_SHARE * limit:
            if not (key := index.least_useful_snapshot(time.time_ns())):
                break
            self._evict(key)
        while sure and index.bytes > limit and (key := index.oldest_leaf()):
            self._evict(key)

    def _evict(self, key: bytes) -> None:
        """Unless another process has used it since it was counted."""
        index = self._index
        with suppress(FileNotFoundError):
            used = os.stat(self._path(key)).st_mtime_ns
            if used > index.entries[key].used:
                return index.put(key, replace(index.entries[key], used=used))
            os.unlink(self._path(key))
            self._evicted += 1
        index.remove(key)
        if (snapshot := snapshot_key(key)) in index.entries:
            self._evict(snapshot)

    def _start_scan(self) -> None:
        self._written = 0
        self._scanner = threading.Thread(target=self._scan, name="cache-scan", daemon=True)
        self._scanner.start()
        self._scanner.join(SCAN_WAIT_SECONDS)

    def _scan(self) -> None:
        """Bring the index up to date with the folder, where others may add or remove files."""
        with self._lock:
            gone = set(self._index.entries)
        for folder in _listed(str(self._root)):
            for file in _listed(folder.path):
                with suppress(OSError):
                    if BLOCK_NAME.fullmatch(file.name) and file.name[:2] == folder.name:
                        gone.discard(key := bytes.fromhex(file.name))
                        self._count(key)
                    elif _is_abandoned(file):
                        os.unlink(file)
        with self._lock:
            for key in gone:
                self._index.remove(key)
            self._indexed = True
            self.limit.measured(self._index.bytes)
            try:
                self._index.pin(self.names.pinned_keys())
                self._trim(self.limit.bytes)
            except OSError as error:
                self._error = str(error)

    def _count(self, key: bytes) -> None:
        if key in self._index.entries:
            return
        with open(self._path(key), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            try:
                _, parent, _ = blockfile.decode_header(file.read(blockfile.HEADER.size))
            except DamagedBlock:
                parent = None
        with self._lock:
            self._index.put(key, Entry(parent, status.st_size, status.st_mtime_ns))


def _listed(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _is_abandoned(file: os.DirEntry[str]) -> bool:
    partial = file.name.endswith(PARTIAL_SUFFIX)
    return partial and file.stat().st_mtime < time.time() - ABANDONED_SECONDS
