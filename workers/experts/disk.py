"""Reading experts from the checkpoint while it serves."""

import errno
import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import PANEL_ROWS, Matrix, allocate
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.errors import Unreadable
from moeray.workers.experts.parts import Part

FEWEST_READERS, READERS = 4, 16  # an SSD needs several reads at once
PIECE_BYTES = 2 << 20
BUFFER_BYTES = 2 * PIECE_BYTES  # of each reader: a piece, its scales, and their pages' ends
READER_BYTES = BUFFER_BYTES + 4 * PIECE_BYTES  # with the copies that join scales to codes
MEASURED_PIECES = 128
USUAL_RATE = 3e9  # bytes per second, of an NVMe disk


class Disk:
    """Each reader packs what it has read, so packing overlaps the other reads.

    Nothing is mapped, since a failed read would then kill the process.
    """

    def __init__(self, checkpoint: Checkpoint, cpus: Sequence[int]) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a model may have hundreds of files
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._stamps = dict(zip(checkpoint.files, checkpoint.stamps, strict=True))
        self._files = {
            (path, direct): self._open(path, direct)
            for path in checkpoint.files
            for direct in (False, True)
        }
        self._own = threading.local()
        count = min(max(2 * len(cpus), FEWEST_READERS), READERS)
        self.readers = ThreadPoolExecutor(count, "disk", os.sched_setaffinity, (0, cpus))

    def start(self, part: Part, matrix: Matrix) -> list[Future[None]]:
        """Fill `matrix`, a piece at a time."""
        panels = max(1, PIECE_BYTES // (PANEL_ROWS * part.stored.row_bytes))
        firsts = range(0, len(matrix.panels) if part.columns else 0, panels)
        return [
            self.readers.submit(self._fill, part, at * PANEL_ROWS, matrix.panels[at : at + panels])
            for at in firsts
        ]

    def measure(self) -> float:
        """Bytes per second, from places all over the largest file."""
        path, stamp = max(self._stamps.items(), key=lambda file: file[1].size)
        size = min(PIECE_BYTES, stamp.size)
        offsets = np.linspace(0, stamp.size - size, MEASURED_PIECES, dtype=int).tolist()

        def read(offset: int) -> None:
            self._rewind()
            self._read(True, path, offset, size)

        began = time.perf_counter()
        list(self.readers.map(read, offsets))
        return MEASURED_PIECES * size / (time.perf_counter() - began)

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

    def _fill(self, part: Part, first_row: int, panels: NDArray[np.uint8]) -> None:
        self._rewind()
        stop = min(first_row + len(panels) * PANEL_ROWS, part.stored.rows)
        # Every worker needs a part of each row of `down`, and the page cache reads it once for all.
        read = partial(self._read, part.columns == part.stored.columns)
        piece = replace(part, stored=part.stored.row_range(first_row, stop).read_by(read))
        piece.pack(piece.raw(), panels.ravel())

    def _rewind(self) -> None:
        if not hasattr(self._own, "buffer"):
            self._own.buffer = allocate(BUFFER_BYTES)
        self._own.free = self._own.buffer

    def _read(self, direct: bool, path: Path, offset: int, size: int) -> NDArray[np.uint8]:
        """Whole pages, as direct reads must be. The bytes last until the next `_rewind`."""
        file, before = self._files[path, direct], offset % mmap.PAGESIZE
        length = before + size + -(before + size) % mmap.PAGESIZE
        free = self._own.free if length <= len(self._own.free) else allocate(length)
        buffer, self._own.free = free[:length], free[length:]
        try:
            count = os.preadv(file, [buffer.data], offset - before)
        except OSError as error:
            raise Unreadable(f"{path} cannot be read: {error.strerror}. Check its disk.") from None
        if not Stamp.of(file).matches(self._stamps[path]):
            raise Unreadable(f"{path} has changed since the server started. Restart the server.")
        if count < before + size:
            raise Unreadable(f"{path} gave only a part of what was read. Check its disk.")
        return buffer[before : before + size]


def disk_rate(checkpoint: Checkpoint) -> float:
    """Measured, unless the files are only headers."""
    if any(file.stat().st_blocks * 512 < file.stat().st_size / 4 for file in checkpoint.files):
        return USUAL_RATE
    disk = Disk(checkpoint, sorted(os.sched_getaffinity(0)))
    with disk.readers:
        return disk.measure()
