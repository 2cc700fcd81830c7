"""Reading experts from the checkpoint while it serves."""

import errno
import mmap
import os
import resource
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.matrix import allocate
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.errors import Unreadable

FEWEST_READERS, READERS = 4, 16  # an SSD needs several reads at once
PIECE_BYTES = 2 << 20
BUFFERS = 32  # each for a piece that waits to be packed
DISK_BYTES = (BUFFERS + 4 * READERS) * PIECE_BYTES  # with the copies that join scales to codes
MEASURED_PIECES = 128
USUAL_RATE = 3e9  # bytes per second, of an NVMe disk


class Disk:
    """A checkpoint's open files, and the threads that read them."""

    def __init__(self, checkpoint: Checkpoint, cpus: Sequence[int], least_piece: int = 0) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a model may have hundreds of files
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._stamps = dict(zip(checkpoint.files, checkpoint.stamps, strict=True))
        self.files = {path: self._file(path, stamp) for path, stamp in self._stamps.items()}
        size = _in_pages(max(PIECE_BYTES, least_piece))
        count = min(max(2 * len(cpus), FEWEST_READERS), READERS)
        self.readers = _native.Readers(count, cpus, allocate(BUFFERS * size).reshape(BUFFERS, size))

    def read(self, direct: bool, path: Path, offset: int, size: int) -> NDArray[np.uint8]:
        """On the calling thread."""
        memory = np.empty(_in_pages(size) + mmap.PAGESIZE, np.uint8)
        buffer = memory[-memory.ctypes.data % mmap.PAGESIZE :]
        return buffer[self.files[path].read(offset, size, direct, buffer) :][:size]

    def measure(self) -> float:
        """Bytes per second, from places all over the largest file."""
        path, stamp = max(self._stamps.items(), key=lambda file: file[1].size)
        size = min(PIECE_BYTES, stamp.size)
        offsets = np.linspace(0, stamp.size - size, MEASURED_PIECES, dtype=int).tolist()
        began = time.perf_counter()
        self.readers.pass_over(self.files[path], offsets, size)
        return MEASURED_PIECES * size / (time.perf_counter() - began)

    def _file(self, path: Path, stamp: Stamp) -> _native.File:
        name = os.fsencode(path).decode(errors="replace")
        return _native.File(name, self._open(path, False), self._open(path, True), *stamp[:2])

    def _open(self, path: Path, direct: bool) -> int:
        try:
            file = os.open(path, os.O_RDONLY | os.O_DIRECT * direct)
        except OSError as error:
            if direct and error.errno == errno.EINVAL:  # this file system always caches
                return self._open(path, False)
            raise Unreadable(f"{path} cannot be opened: {error.strerror}.") from None
        weakref.finalize(self, os.close, file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        return file


def _in_pages(size: int) -> int:
    """Direct reads are of whole pages, and these bytes may begin anywhere in one."""
    return size + -size % mmap.PAGESIZE + 2 * mmap.PAGESIZE


def disk_rate(checkpoint: Checkpoint) -> float:
    """Measured, unless the files are only headers."""
    if any(file.stat().st_blocks * 512 < file.stat().st_size / 4 for file in checkpoint.files):
        return USUAL_RATE
    return Disk(checkpoint, sorted(os.sched_getaffinity(0))).measure()


_native.raise_when_unreadable(Unreadable)
