"""A shard whose RAM holds only the most used experts. csrc/paging reads the others as needed."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.matrix import PANEL_ROWS, TYPES, allocate, install_codebook
from moeray.workers.experts.disk import DISK_BYTES, Disk
from moeray.workers.experts.loader import Expert, Loader, Parts
from moeray.workers.experts.parts import Part, placed
from moeray.workers.experts.residency import HALF_LIFE_TOKENS, Paging, Uses
from moeray.workers.experts.shard import Batches, ExpertShard, Shard

WAVE_PAIRS = 1024  # of a token and an expert, whose results wait to be added in order
PAGING_COUNTERS = "expert_hits", "expert_misses", "expert_disk_bytes"

log = logging.getLogger(__name__)


def paged_shard_bytes(place_sizes: Sequence[int], resident: int, hidden: int) -> int:
    """A `PagedShard`'s memory. A place has room for any expert of its layer."""
    places = resident * sum(place_sizes) + max(place_sizes, default=0)
    return places + DISK_BYTES + WAVE_PAIRS * 4 * hidden


class PagedShard(Shard):
    """It gives the results of an `ExpertShard`, to the last bit."""

    native: "_native.Pager"

    def __init__(self, loader: Loader, layers: Sequence[int], paging: Paging) -> None:
        super().__init__(loader)
        share, threads, spec = self.share, self.threads, self.spec
        self._loaded, self._uses = False, Uses(share.checkpoint, paging.folder)
        if share.index == 0:  # all the workers see the same uses
            self._uses.keep_saving()

        sizes = {layer: max(share.sizes(layer)) for layer in layers}
        self._memory = allocate(paging.resident * sum(sizes.values()) + max([0, *sizes.values()]))
        self._places, spare = {}, self._memory
        for layer, size in sizes.items():
            for id in self._uses.most_used(layer, paging.resident):
                self._places[layer, id], spare = spare[:size], spare[size:]

        ids = range(spec.routing.experts)
        self._parts = {(layer, id): share.parts(layer, id) for layer in layers for id in ids}
        every = [part for parts in self._parts.values() for part in parts]
        for format in {part.format for part in every}:
            install_codebook(format)
        disk = Disk(share.checkpoint, threads.cpus, PANEL_ROWS * max([0, *map(_row_bytes, every)]))
        biases = dict(loader.biases(self._parts))

        def described(key: tuple[int, int]) -> object:
            parts = self._parts[key]
            stored = sum(part.stored_bytes for part in parts)
            return [_fields(p, disk) for p in parts], biases.get(key), stored, self._places.get(key)

        self.native = _native.Pager(
            spec.hidden,
            spec.activation,
            HALF_LIFE_TOKENS * spec.routing.active,
            WAVE_PAIRS,
            spare,
            {at: (self._uses.scores[at], [described((at, id)) for id in ids]) for at in layers},
            disk.readers,
            partial(_join, self._parts, disk),
            partial(log.error, "%s"),
        )

    @property
    def loaded(self) -> bool:
        return self._loaded

    def load(self) -> None:
        self._loader.load(self._parts, self._places)
        self.native.open()
        self._loaded = True

    def batches(self, layer: int, experts: Sequence[int]) -> Batches:
        fetch = _native.Fetch(self.native, layer, experts)
        try:
            missing = fetch.missing
            for batch in ({*experts} - {*missing}, *([id] for id in missing)):
                yield {id: self._at(fetch.bring(self.threads, id), layer, id) for id in batch}
        finally:
            del fetch  # which ends its turn

    def counters(self) -> dict[str, float]:
        counts = zip(PAGING_COUNTERS, self.native.paging_counters(), strict=True)
        return super().counters() | dict(counts)

    def _at(self, address: int, layer: int, id: int) -> Expert:
        return placed(self._parts[layer, id], self._memory[address - self._memory.ctypes.data :])


def _row_bytes(part: Part) -> int:
    return TYPES[part.stored.format].row_bytes(part.stored.columns)


def _fields(part: Part, disk: Disk) -> tuple[object, ...]:
    """Those of a StoredPart in csrc/paging/pager.h."""
    stored = part.stored
    file = None if stored.scales or stored.row_step else disk.files[stored.path]
    where = file, stored.offset, stored.format, _row_bytes(part), part.first_column, part.whole
    return *where, part.format, stored.rows, part.columns


def _join(
    parts: Parts, disk: Disk, layer: int, id: int, at: int, row: int, out: NDArray[np.uint8]
) -> None:
    part = parts[layer, id][at]
    rows = part.stored.row_range(row, row + len(out))
    out[:] = rows.read_by(partial(disk.read, part.whole)).raw()


def open_shard(loader: Loader, layers: Sequence[int], paging: Paging | None) -> Shard:
    """It has yet to `load`."""
    return PagedShard(loader, layers, paging) if paging else ExpertShard(loader, layers, ())
