"""Finding and reading the blocks in a folder."""

import errno
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.blockfile import DamagedBlock
from moeray.workers.engine.keys import snapshot_key
from moeray.workers.engine.store.blocks import Block

log = logging.getLogger(__name__)


class BlockReader:
    """The files are the only state, and a file's modification time is its last use."""

    def __init__(self, folder: Path) -> None:
        self.damaged = 0
        self._root = blockfile.root_in(folder)

    def count(self, keys: Iterable[bytes]) -> int:
        """As `match`, but it is not a use."""
        return len(self._leading(keys))

    def match(self, keys: Iterable[bytes]) -> int:
        if stored := self._leading(keys):  # its ancestors outlive the last, so they need no mark
            self._touch(stored[-1], time.time_ns())
        return len(stored)

    def last_snapshot(self, keys: Sequence[bytes]) -> int:
        for place in range(len(keys), 0, -1):
            if os.path.exists(self._path(key := snapshot_key(keys[place - 1]))):
                self._touch(key, time.time_ns())
                return place
        return 0

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        blocks = []
        for key in keys:
            if (block := self._read(key)) is None:
                break
            blocks.append(block)
        return blocks

    def _leading(self, keys: Iterable[bytes]) -> list[bytes]:
        return list(takewhile(lambda key: os.path.exists(self._path(key)), keys))

    def _path(self, key: bytes) -> str:
        """A string, because building a `Path` costs more than the look-up does."""
        name = key.hex()
        return f"{self._root}/{name[:2]}/{name}"

    def _touch(self, key: bytes, now: int) -> None:
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self._path(key), ns=(now, now))

    def _read(self, key: bytes) -> Block | None:
        try:
            # NumPy asks for huge pages. Faulting in small ones takes longer than the read.
            block = blockfile.decode(np.fromfile(self._path(key), np.uint8).data.toreadonly())
            if block.key != key:
                raise DamagedBlock("it holds another block")
            return block
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (DamagedBlock, OSError) as error:
            log.warning("Cache block %s is unusable: %s", self._path(key), error)
            if not isinstance(error, OSError) or error.errno == errno.EIO:
                self.damaged += 1
                with suppress(OSError):  # make way for a sound copy
                    os.unlink(self._path(key))
        return None
