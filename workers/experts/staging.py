"""Expert workers copy their slices into a ring of shared memory, for a GPU to fetch.

Orders and replies go through a pair of pipes, which close when either side dies.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from io import FileIO
from multiprocessing.connection import Connection, Pipe

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.matrix import PANEL_ROWS, packed_bytes
from moeray.workers.errors import ExpertsUnavailable, Unreadable
from moeray.workers.experts.loader import Expert
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.experts.shard import Shard

STAGE_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Descriptor:
    """An open file, as other processes find it."""

    path: str
    inode: int

    @classmethod
    def of(cls, file: int) -> "Descriptor":
        return cls(f"/proc/{os.getpid()}/fd/{file}", os.fstat(file).st_ino)

    def open(self, mode: str) -> FileIO:
        """A frozen worker may come late, when the number stands for another file."""
        file = FileIO(self.path, mode, opener=_open_at_once)
        if os.fstat(file.fileno()).st_ino != self.inode:
            file.close()
            raise ExpertsUnavailable("The GPU has given up on this line.")
        os.set_blocking(file.fileno(), True)
        return file


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags & ~(os.O_CREAT | os.O_TRUNC) | os.O_NONBLOCK)


@dataclass(frozen=True)
class Line:
    """A ring, and a worker's ends of its pipes."""

    ring: Descriptor
    orders: Descriptor
    replies: Descriptor


@dataclass(frozen=True)
class StageOrder:
    """Write these experts, one after another, from byte `start` of the ring."""

    start: int
    layer: int
    experts: Sequence[int]
    packed: PackedExpert


class Stagers:
    """The GPU's side. After a failure it must be closed, and another one opened."""

    def __init__(
        self, ring: Descriptor, count: int, open_line: Callable[[int, Line], None]
    ) -> None:
        self._pipes: list[tuple[Connection, Connection]] = []
        try:
            for worker in range(count):
                (their_orders, orders), (replies, their_replies) = Pipe(False), Pipe(False)
                self._pipes.append((orders, replies))
                with their_orders, their_replies:
                    ends = (Descriptor.of(end.fileno()) for end in (their_orders, their_replies))
                    open_line(worker, Line(ring, *ends))
        except ExpertsUnavailable:
            self.close()
            raise

    def order(self, order: StageOrder) -> None:
        for orders, _ in self._pipes:
            with suppress(BrokenPipeError):  # `wait` will tell
                orders.send(order)

    def wait(self) -> float:
        """For the oldest open order. Returns the seconds that the slowest worker spent on it."""
        seconds = []
        for _, replies in self._pipes:
            if not replies.poll(STAGE_SECONDS):
                raise ExpertsUnavailable("An expert worker missed its deadline.")
            try:
                seconds.append(replies.recv())
            except EOFError:
                raise ExpertsUnavailable("An expert worker has stopped.") from None
            if isinstance(seconds[-1], Unreadable):
                raise seconds[-1]
        return max(seconds)

    def close(self) -> None:
        for orders, replies in self._pipes:
            orders.close()
            replies.close()


class Stager:
    """A worker's side. The workers' slices land side by side, so they write whole experts."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._threads: dict[Descriptor, threading.Thread] = {}  # by ring

    def open(self, line: Line) -> None:
        with line.ring.open("r+") as file, line.orders.open("r") as a, line.replies.open("w") as b:
            ring = np.asarray(np.memmap(file, np.uint8, "r+"))
            orders, replies = Connection(os.dup(a.fileno())), Connection(os.dup(b.fileno()))
        # An order that was given up on would overwrite a slot that is in use again.
        if earlier := self._threads.get(line.ring):
            earlier.join()
        work = threading.Thread(None, self._serve, "stage", (ring, orders, replies), daemon=True)
        self._threads[line.ring] = work
        work.start()

    def stage(self, ring: NDArray[np.uint8], order: StageOrder) -> None:
        """On the worker's own threads, which take turns between this and computing."""
        threads = self._shard.threads

        def copy(batch: dict[int, Expert]) -> None:
            for source, target in self._pairs(ring, order, batch):
                _native.copy(threads, source.view(np.float32), target.view(np.float32))

        with closing(self._shard.batches(order.layer, order.experts)) as batches:
            for batch in batches:
                threads.run(threads.record(partial(copy, batch)))

    def _serve(self, ring: NDArray[np.uint8], orders: Connection, replies: Connection) -> None:
        with orders, replies:
            try:
                while True:
                    order, began = orders.recv(), time.perf_counter()
                    try:
                        self.stage(ring, order)
                    except Unreadable as error:
                        replies.send(error)
                        continue
                    replies.send(time.perf_counter() - began)
            except (EOFError, BrokenPipeError):
                return
            except Exception:
                log.exception("Experts could not be copied for a GPU")

    def _pairs(
        self, ring: NDArray[np.uint8], order: StageOrder, batch: dict[int, Expert]
    ) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """Sources and targets: some of gate's and up's panels, and a part of each of down's."""
        packed = order.packed
        for id, matrices in batch.items():
            target = ring[order.start + order.experts.index(id) * packed.nbytes :]
            first = self._shard.share.columns(order.layer, id).start
            for part, matrix in zip(packed.parts, matrices[:3], strict=True):
                whole = target[part.span].reshape(-1, packed_bytes(part.format, 1, part.columns))
                if part is packed.parts[-1]:
                    whole = whole[:, packed_bytes(part.format, 1, first) :]
                else:
                    whole = whole[first // PANEL_ROWS :]
                if matrix.panels.size:
                    yield matrix.panels, whole[: len(matrix.panels), : matrix.panels.shape[1]]
