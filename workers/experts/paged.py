"""A shard whose RAM holds only the most used experts. The others are read as they are chosen."""

import logging
import time
from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.ops import Tensor
from moeray.workers.errors import Unreadable
from moeray.workers.experts.disk import READER_BYTES, READERS
from moeray.workers.experts.loader import Expert, Loader
from moeray.workers.experts.mailbox import RELAY_TOKENS
from moeray.workers.experts.pager import SPARE_PLACES, Pager, Paging
from moeray.workers.experts.shard import COUNTERS, ExpertShard

WAVE_PAIRS = RELAY_TOKENS  # of a token and an expert, whose results wait to be added in order

log = logging.getLogger(__name__)


def paged_shard_bytes(place_sizes: Sequence[int], resident: int, hidden: int) -> int:
    """A `PagedShard`'s memory. A place has room for any expert of its layer."""
    places = resident * sum(place_sizes) + SPARE_PLACES * max(place_sizes, default=0)
    return places + READERS * READER_BYTES + 2 * WAVE_PAIRS * 4 * hidden


class PagedShard:
    """It gives the results of an `ExpertShard`, to the last bit."""

    def __init__(self, loader: Loader, layers: Sequence[int], paging: Paging) -> None:
        self.share, self.threads, self.spec = loader.share, loader.threads, loader.share.spec
        self.loaded = False
        self._loader, self._pager = loader, Pager(loader, paging, layers)
        self._calls = Calls(self._pager, loader)  # apart, or this and `native` would never be freed
        self.native = _native.CallingShard(self._calls)

    def load(self) -> None:
        self._pager.load()
        self.loaded = True

    def compute(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        self.native.compute(self.threads, layer, hidden, ids, weights, out)

    def batches(
        self, layer: int, experts: Sequence[int]
    ) -> Generator[dict[int, Expert], None, None]:
        """Each lasts until the next is asked for."""
        with self._pager.fetching(layer, experts):
            yield from self._pager.arrivals(layer, experts)

    def counters(self) -> dict[str, float]:
        loaded = {"expert_loaded_bytes": self._loader.nbytes}
        return {**self._calls.counts, **self._pager.counts, **loaded}


class Calls:
    """Experts are computed in the order in which they arrive, and added in that of their ids."""

    def __init__(self, pager: Pager, loader: Loader) -> None:
        self._pager, self._threads, self._spec = pager, loader.threads, loader.share.spec
        self._rows = np.empty((2, WAVE_PAIRS, self._spec.hidden), np.float32)
        self.counts: dict[str, float] = dict.fromkeys(COUNTERS, 0)

    def __call__(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        began, ids = time.perf_counter(), ids.copy()  # a client that gave up may write the next
        if ids.max(initial=0) >= self._spec.routing.experts:
            raise ValueError("An expert id is out of range.")
        uses = np.bincount(ids[ids >= 0], minlength=self._spec.routing.experts)
        experts = np.flatnonzero(uses).tolist()
        pairs = np.argsort(ids, None, kind="stable")[ids.size - uses.sum() :]
        tokens, weights = (pairs // ids.shape[1]).astype(np.int32), weights.ravel()[pairs]
        starts = [0, *uses.cumsum().tolist()]
        out[:] = 0
        try:
            with self._pager.fetching(layer, experts, uses):
                for wave in _waves(experts, starts):
                    own = slice(starts[wave[0]], starts[wave[-1] + 1])
                    rows = self._compute(layer, wave, starts, hidden, tokens)
                    arguments = self._rows[1], rows, tokens[own], weights[own], out
                    _native.add_weighted(self._threads, *arguments)
                self.counts["expert_calls"] += 1
                self.counts["expert_tokens"] += len(tokens)
                self.counts["expert_seconds"] += time.perf_counter() - began
        except Exception as error:  # of which a mailbox passes on only the kind
            log.error("%s", error, exc_info=not isinstance(error, Unreadable))
            raise

    def _compute(
        self, layer: int, wave: list[int], starts: list[int], hidden: Tensor, tokens: Tensor
    ) -> NDArray[np.int32]:
        """Each of the wave's pairs as a token of its own. Returns the rows of their results."""
        first, stop = starts[wave[0]], starts[wave[-1] + 1]
        if stop - first > self._rows.shape[1]:
            self._rows = np.empty((2, stop - first, self._spec.hidden), np.float32)
        rows, done = np.empty(stop - first, np.int32), 0
        for batch in self._pager.arrivals(layer, wave):
            spans = [np.arange(starts[id], starts[id + 1]) for id in batch]
            pairs = np.concatenate(spans)
            ids = np.arange(len(spans), dtype=np.int32).repeat([len(s) for s in spans])[:, None]
            inputs, results = self._rows[:, done : done + len(pairs)]
            _native.gather(self._threads, hidden, tokens[pairs], inputs)
            shard = _native.Shard(self._spec.hidden, {0: [*batch.values()]}, self._spec.activation)
            shard.compute(self._threads, 0, inputs, ids, np.ones(ids.shape, np.float32), results)
            rows[pairs - first] = np.arange(done, done := done + len(pairs))
            self.counts["expert_bytes"] += shard.counters()[3]
        return rows


def _waves(experts: list[int], starts: list[int]) -> Iterator[list[int]]:
    """Runs of experts with few enough pairs."""
    wave: list[int] = []
    for id in experts:
        if wave and starts[id + 1] - starts[wave[0]] > WAVE_PAIRS:
            yield wave
            wave = []
        wave.append(id)
    if wave:
        yield wave


Shard: TypeAlias = ExpertShard | PagedShard


def open_shard(loader: Loader, layers: Sequence[int], paging: Paging | None) -> Shard:
    """It has yet to `load`."""
    if paging:
        return PagedShard(loader, layers, paging)
    share = loader.share
    shape = share.index, share.count, share.quantize
    return ExpertShard(
        share.checkpoint, loader.threads, *shape, loader.progress, layers, (), loader.passed
    )
