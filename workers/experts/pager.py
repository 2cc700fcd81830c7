"""Places in RAM for some of each layer's experts, and the reads that bring in the others."""

import hashlib
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import allocate, blank_matrix
from moeray.workers.experts.disk import Disk
from moeray.workers.experts.loader import Expert, Held, Loader
from moeray.workers.experts.residency import Uses

SPARE_PLACES = 8  # for experts that are read and do not stay


@dataclass(frozen=True)
class Paging:
    resident: int  # experts of each layer
    folder: Path | None = None  # where their uses are remembered


@dataclass(frozen=True)
class Read:
    expert: Expert
    pieces: list[Future[None]]
    spare: NDArray[np.uint8] | None


class Pager:
    def __init__(self, loader: Loader, paging: Paging, layers: Sequence[int]) -> None:
        self._loader, self._share = loader, (share := loader.share)
        checkpoint, spec = share.checkpoint, share.checkpoint.spec
        files = zip(checkpoint.files, checkpoint.stamps, strict=True)
        name = hashlib.sha256(repr([spec.layers, *((f.name, s.size) for f, s in files)]).encode())
        file = paging.folder and paging.folder / "expert-uses" / name.hexdigest()
        self._uses = Uses(spec.layers, spec.routing.experts, file)

        sizes = {layer: max(share.sizes(layer)) for layer in layers}
        self._places = {
            layer: dict(
                zip(
                    self._uses.most_used(layer, paging.resident),
                    _places(paging.resident, size),
                    strict=True,
                )
            )
            for layer, size in sizes.items()
        }
        self._spares = _places(SPARE_PLACES, max(sizes.values(), default=0))
        self._biases = dict(loader.biases(np.ndindex(spec.layers, spec.routing.experts)))
        self._held: Held = {}  # an expert may have a place, and a failed read
        self._disk, self._lock = Disk(checkpoint, loader.threads.cpus), threading.Lock()
        self._waiting: deque[int] = deque()
        self._reads: dict[int, Read] = {}
        self.counts = Counter({"expert_hits": 0, "expert_misses": 0, "expert_disk_bytes": 0})

    def load(self) -> None:
        self._held = self._loader.load(
            {(layer, id): at for layer, own in self._places.items() for id, at in own.items()}
        )

    @contextmanager
    def fetching(
        self, layer: int, experts: Sequence[int], uses: NDArray[np.intp] | None = None
    ) -> Iterator[None]:
        """Starts the reads for `arrivals`. `uses` counts a call's tokens, by expert."""
        if layer not in self._places:
            raise ValueError("This worker holds no experts of that layer.")
        with self._lock:
            self._waiting.extend(id for id in experts if (layer, id) not in self._held)
            if uses is not None:
                self._follow(layer, experts, uses)
            try:
                self._start_reads(layer)
                yield
            finally:  # no read may go on into a place that is given out again
                self._waiting.clear()
                while self._reads:
                    read = self._reads.popitem()[1]
                    wait(read.pieces)
                    self._release(read)

    def arrivals(self, layer: int, experts: Sequence[int]) -> Iterator[dict[int, Expert]]:
        """The next of those being fetched: first all that are in RAM. Each lasts until the next."""
        present = {id: self._held[layer, id] for id in experts if (layer, id) in self._held}
        if present:
            yield present
        for id in experts:
            if id in present:
                continue
            read = self._reads[id]
            for piece in read.pieces:
                piece.result()
            if read.spare is None:
                self._held[layer, id] = read.expert
            yield {id: read.expert}
            self._release(self._reads.pop(id))
            self._start_reads(layer)

    def _follow(self, layer: int, experts: Sequence[int], uses: NDArray[np.intp]) -> None:
        places, missing = self._places[layer], len(self._waiting)
        self.counts.update(expert_hits=len(experts) - missing, expert_misses=missing)
        self._uses.observe(layer, uses, uses.sum() / self._share.checkpoint.spec.routing.active)
        if rising := [id for id in self._waiting if id not in places]:
            for new, old in self._uses.swaps(layer, rising, places.keys() - experts).items():
                self._held.pop((layer, old), None)
                places[new] = places.pop(old)
        if self._share.index == 0:  # all the workers see the same uses
            self._uses.save_soon()

    def _start_reads(self, layer: int) -> None:
        places = self._places[layer]
        while self._waiting and (self._spares or self._waiting[0] in places):
            id = self._waiting.popleft()
            spare = None if id in places else self._spares.pop()
            self._reads[id] = read = Read([], [], spare)
            for part, memory in self._share.placed(
                layer, id, places[id] if spare is None else spare
            ):
                matrix = blank_matrix(part.format, part.stored.rows, part.columns, memory)
                read.expert.append(matrix)
                read.pieces.extend(self._disk.start(part, matrix))
                self.counts["expert_disk_bytes"] += part.stored_bytes
            if (layer, id) in self._biases:
                read.expert.append(self._biases[layer, id])

    def _release(self, read: Read) -> None:
        if read.spare is not None:
            self._spares.append(read.spare)


def _places(count: int, size: int) -> list[NDArray[np.uint8]]:
    return list(allocate(count * size).reshape(count, size))
