"""An expert worker's side of the staging ring: it copies out its slices for a GPU to fetch."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import PANEL_ROWS, packed_bytes
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.experts.shard import ExpertShard

Owner: TypeAlias = tuple[int, int]  # of a ring: an attention worker, and its card's first layer


@dataclass(frozen=True)
class StageOrder:
    """Write these experts, one after another, from byte `start` of the ring."""

    owner: Owner
    path: str
    number: int  # grows with each of the owner's orders, also across its restarts
    start: int
    layer: int
    experts: Sequence[int]
    packed: PackedExpert


class Stager:
    """The workers' slices land side by side, so together they write whole experts."""

    def __init__(self, shard: ExpertShard) -> None:
        self._shard, cpus = shard, shard.threads.cpus
        self._copiers = ThreadPoolExecutor(len(cpus), "stage", os.sched_setaffinity, (0, cpus))
        self._lock = threading.Lock()
        self._rings: dict[Owner, tuple[int, NDArray[np.uint8]]] = {}
        self._last: dict[Owner, int] = {}

    def stage(self, order: StageOrder) -> None:
        with self._lock:
            # An order that its owner gave up on would overwrite a slot that is in use again.
            if order.number <= self._last.get(order.owner, 0):
                raise ValueError("A later order has overtaken this one.")
            self._last[order.owner] = order.number
            ring, size = self._ring(order)[order.start :], order.packed.nbytes
            copies = [
                self._copiers.submit(np.copyto, *pair)
                for at, expert in enumerate(order.experts)
                for pair in self._pairs(order, expert, ring[at * size : (at + 1) * size])
            ]
            for copy in copies:
                copy.result()

    def _ring(self, order: StageOrder) -> NDArray[np.uint8]:
        inode = os.stat(order.path).st_ino
        if order.owner not in self._rings or self._rings[order.owner][0] != inode:
            self._rings[order.owner] = inode, np.asarray(np.memmap(order.path, np.uint8, "r+"))
        return self._rings[order.owner][1]

    def _pairs(
        self, order: StageOrder, expert: int, target: NDArray[np.uint8]
    ) -> list[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        """Targets and sources: some of gate's and up's panels, and a part of each of down's."""
        first, *matrices = self._shard.slice(order.layer, expert)
        pairs = []
        for index, (part, matrix) in enumerate(zip(order.packed.parts, matrices, strict=True)):
            whole = target[part.span].reshape(-1, packed_bytes(part.format, 1, part.columns))
            row, byte = (
                (first // PANEL_ROWS, 0) if index < 2 else (0, packed_bytes(part.format, 1, first))
            )
            rows, width = matrix.panels.shape
            pairs.append((whole[row : row + rows, byte : byte + width], matrix.panels))
        return pairs
