"""The n-gram table, which is read from the checkpoint's files a row at a time."""

import os
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.files import unsupported
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.spec import NgramTable


class DiskTable:
    """A `Table`. It maps nothing, so only the kernel's page cache ever holds the rows."""

    def __init__(
        self, spec: NgramTable, shards: Sequence[StoredTensor], threads: ThreadPool
    ) -> None:
        for start, rows in zip(spec.head_starts, spec.head_rows, strict=True):
            if not 0 <= start < start + rows <= sum(shard.rows for shard in shards):
                raise unsupported(shards[0].path, "n-gram heads that reach beyond their table")
        codes = [replace(s, format="F8_E4M3", scales=None) if s.scales else s for s in shards]
        scales = [s.scales.values for s in shards if s.scales and s.scales.values]
        self._parts = [_DiskRows(part, threads) for part in (codes, scales) if part]

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        values, *scales = (part.read(rows) for part in self._parts)
        for own in scales:
            values *= own.repeat(values.shape[1] // own.shape[1], axis=1)
        return values

    def request(self, rows: NDArray[np.int64]) -> None:
        for part in self._parts:
            part.request(rows)


class _DiskRows:
    def __init__(self, shards: Sequence[StoredTensor], threads: ThreadPool) -> None:
        self._form, self._threads = shards[0], threads
        self._starts = np.cumsum([0, *(shard.rows for shard in shards)])
        opened = {path: os.open(path, os.O_RDONLY) for path in {shard.path for shard in shards}}
        for file in opened.values():
            weakref.finalize(self, os.close, file)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        self._files = np.array([opened[shard.path] for shard in shards], np.int32)
        self._offsets = np.array([shard.offset for shard in shards], np.int64)

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        raw = np.empty((len(rows), self._form.row_bytes), np.uint8)
        try:
            _native.read_rows(self._threads, *self._places(rows), raw)
        except RuntimeError as error:
            raise UserError(
                f"The n-gram table in {self._form.path} cannot be read: {error}. Check its disk."
            ) from None
        return self._form.decode(raw)

    def request(self, rows: NDArray[np.int64]) -> None:
        _native.request_rows(self._threads, *self._places(rows), self._form.row_bytes)

    def _places(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        shard = np.searchsorted(self._starts, rows, "right") - 1
        within = (rows - self._starts[shard]) * self._form.row_bytes
        return self._files[shard], self._offsets[shard] + within
