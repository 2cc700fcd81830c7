"""Blocks as files in a folder."""

import logging
import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.blockfile import DamagedBlock
from moeray.cluster.cache.index import Entry, Index
from moeray.workers.engine.blocks import Block
from moeray.workers.engine.files import PARTIAL_SUFFIX, write_private

DEFAULT_CACHE_BYTES = 20 << 30
RESCAN_SECONDS = 600  # how soon the blocks of others who share the folder are counted
ABANDONED_SECONDS = 600  # a partial file this old has lost its writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoreStats:
    blocks: int
    bytes: int
    max_bytes: int
    evicted: int
    damaged: int
    error: str | None  # why the last save failed, if it did


class DiskStore:
    """A `BlockStore`, safe across threads and across processes that share the folder.

    The files are the only state. Reads go straight to them, and a file's modification time is its
    last use. The index serves eviction alone, so no read waits for it to be built.
    """

    def __init__(self, folder: Path, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._root = folder / f"blocks-{blockfile.FORMAT}"
        self._max_bytes = max_bytes
        self._evicted = self._damaged = 0
        self._error: str | None = None
        self._lock = threading.Lock()  # held to change the index
        self._index = Index()
        self._rescan_at = 0.0
        threading.Thread(target=self._first_scan, name="cache-scan", daemon=True).start()

    def match(self, keys: Sequence[bytes]) -> int:
        count = 0
        while count < len(keys) and os.path.exists(self._path(keys[count])):
            count += 1
        if count:  # its ancestors outlive it, so they need no mark
            self._touch(keys[count - 1], time.time_ns())
        return count

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        blocks = []
        for key in keys:
            try:
                block = blockfile.decode(self._path(key).read_bytes())
                if block.key != key:
                    raise DamagedBlock("it holds another block")
            except FileNotFoundError:
                break
            except (DamagedBlock, OSError) as error:
                self._discard(key, error)
                break
            blocks.append(block)
        return blocks

    def save(self, blocks: Sequence[Block]) -> None:
        """Skips a block whose parent is gone. Raises OSError if the disk refuses."""
        with self._lock:
            try:
                if time.monotonic() >= self._rescan_at:
                    self._scan()
                for block in blocks:
                    self._write(block)
            except OSError as error:
                self._error = str(error)
                raise
            self._error = None

    def stats(self) -> StoreStats:
        index = self._index
        return StoreStats(
            len(index.entries),
            index.bytes,
            self._max_bytes,
            self._evicted,
            self._damaged,
            self._error,
        )

    def _path(self, key: bytes) -> Path:
        name = key.hex()
        return self._root / f"{name[:2]}/{name}"

    def _touch(self, key: bytes, now: int) -> None:
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self._path(key), ns=(now, now))

    def _discard(self, key: bytes, why: Exception) -> None:
        """Make way for a sound copy. The index catches up when that is written."""
        log.warning("Cache block %s is unusable: %s", self._path(key), why)
        self._damaged += 1
        with suppress(OSError):
            self._path(key).unlink()

    def _write(self, block: Block) -> None:
        path = self._path(block.key)
        if path.exists() or (block.parent and not self._path(block.parent).exists()):
            return
        parts, now = blockfile.encode(block), time.time_ns()
        self._index.put(block.key, Entry(block.parent, sum(map(len, parts)), now))
        try:
            self._trim()
            if block.key in self._index.entries:  # or its own chain fills the cache
                write_private(path, parts)
                self._touch(block.key, now)
        except OSError:
            self._index.remove(block.key)
            raise

    def _trim(self) -> None:
        index = self._index
        while index.bytes > self._max_bytes:
            key = index.oldest_leaf()
            with suppress(FileNotFoundError):
                used = self._path(key).stat().st_mtime_ns
                if used > index.entries[key].used:
                    index.put(key, replace(index.entries[key], used=used))
                    continue
                self._path(key).unlink()
                self._evicted += 1
            index.remove(key)

    def _first_scan(self) -> None:
        with suppress(OSError):  # the error shows in `stats`, and again at the next save
            self.save([])

    def _scan(self) -> None:
        index, abandoned_before = Index(), time.time() - ABANDONED_SECONDS
        for path in self._root.glob("??/*"):
            with suppress(OSError):  # another process may remove any file at any time
                if re.fullmatch("[0-9a-f]{64}", path.name):
                    key = bytes.fromhex(path.name)
                    index.put(key, self._index.entries.get(key) or self._read_entry(path))
                elif path.suffix == PARTIAL_SUFFIX and path.stat().st_mtime < abandoned_before:
                    path.unlink()
        self._index = index
        self._rescan_at = time.monotonic() + RESCAN_SECONDS
        self._trim()

    @staticmethod
    def _read_entry(path: Path) -> Entry:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            try:
                _, parent, _ = blockfile.decode_header(file.read(blockfile.HEADER.size))
            except DamagedBlock:
                parent = None
        return Entry(parent, status.st_size, status.st_mtime_ns)
