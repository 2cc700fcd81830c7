"""Several processes reading a checkpoint together, so that the disk delivers each byte once.

Every expert worker needs a part of each row of `down`, and the hash needs everything. The page
cache cannot hold a file that is about to fill the memory. So all go through it in order, none far
ahead of the slowest, and what the slowest has passed is dropped: cached pages would crowd out the
weights' huge pages. Where there is room for both, they stay, and make the next start quicker.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.machine.memory import available_bytes

END = sys.maxsize
LEAD_BYTES = 2 << 30  # the others' positions are some tenths of a second old
FOLIO_BYTES = 2 << 20  # the kernel drops only whole ones
WAIT_SECONDS = 0.02
ROOMY = 3  # times the files' size, in available memory


@dataclass
class Stretch:
    path: Path
    start: int
    stop: int


def stretches(tensors: Iterable[StoredTensor]) -> list[Stretch]:
    """Of tensors in the order of the files. Those within a page of each other share one."""
    found: list[Stretch] = []
    for tensor in tensors:
        last, stop = found and found[-1], tensor.offset + tensor.extent
        if last and last.path == tensor.path and tensor.offset - last.stop < 4096:
            last.stop = max(last.stop, stop)
        else:
            found.append(Stretch(tensor.path, tensor.offset, stop))
    return found


class Reader:
    def __init__(self, convoy: "Convoy") -> None:
        self.position = 0  # in all the files, one after another
        self._convoy = convoy

    def reach(self, path: Path, offset: int) -> None:
        """It needs nothing before this. Waits while that is too far ahead."""
        self.position = self._convoy.starts[path] + offset
        while self.position - self._convoy.drop_passed() > LEAD_BYTES:
            time.sleep(WAIT_SECONDS)

    def reach_tensor(self, tensor: StoredTensor) -> None:
        self.reach(tensor.path, tensor.offset)

    def close(self) -> None:
        self.position = END
        self._convoy.drop_passed()


class Convoy:
    """This process's readers. `others` gives the position of the slowest elsewhere."""

    def __init__(
        self, checkpoint: Checkpoint, readers: int = 1, others: Callable[[], int] = lambda: END
    ) -> None:
        sizes = (stamp.size for stamp in checkpoint.stamps)
        self.starts = dict(zip(checkpoint.files, accumulate(sizes, initial=0), strict=False))
        self.readers = [Reader(self) for _ in range(readers)]
        self._others, self._dropping = others, threading.Lock()
        # The other weights are few, and are read in an order of their own.
        bulk = [
            *(t for name, t in checkpoint.tensors.items() if is_routed(name)),
            *checkpoint.table,
        ]
        if ROOMY * sum(stamp.size for stamp in checkpoint.stamps) < available_bytes():
            bulk.clear()
        bulk.sort(key=lambda tensor: self.starts[tensor.path] + tensor.offset)
        self._cached = deque(stretches(bulk))

    @property
    def position(self) -> int:
        return min((reader.position for reader in self.readers), default=END)

    def drop_passed(self) -> int:
        """Returns the slowest reader's position."""
        slowest = min(self.position, self._others())
        with self._dropping:
            while self._cached:
                first = self._cached[0]
                passed = slowest - self.starts[first.path]
                stop = first.stop if passed >= first.stop else passed - passed % FOLIO_BYTES
                if stop > first.start:
                    advise(first.path, first.start, stop - first.start, os.POSIX_FADV_DONTNEED)
                    first.start = stop
                if stop < first.stop:
                    break
                self._cached.popleft()
        return slowest


def drop_cached(tensor: StoredTensor) -> None:
    """For a reader that is alone."""
    advise(tensor.path, tensor.offset, tensor.extent, os.POSIX_FADV_DONTNEED)


def advise(path: Path, offset: int, size: int, advice: int) -> None:
    if size:  # zero would mean the rest of the file
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), offset, size, advice)
