"""Copies full pages and snapshots to the store, without ever waiting for it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from moeray.kernels.ops import pages_for
from moeray.workers.engine.job import Job
from moeray.workers.engine.keys import snapshot_key
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.engine.slots import Snapshot
from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.blocks import SNAPSHOT, Block, blocks_per_call
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.models.step import Model, Page

STEPS_IN_FLIGHT = 4  # more than one, so that a backlog shrinks even during a long prefill
SNAPSHOTS_IN_FLIGHT = 4
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Unsaved:
    index: int  # of its page, or of its slot
    key: bytes
    parent: bytes | None
    snapshot: bool = False
    likely: bool = False

    @property
    def place(self) -> tuple[int, bool]:
        return self.index, self.snapshot


class Saver:
    """A page waits in the pool for its turn, so the copies never exceed a few steps' KV."""

    def __init__(self, model: Model, scheduler: Scheduler, store: SeededStore) -> None:
        self.errors = 0
        self._model, self._scheduler, self._store = model, scheduler, store
        self._per_call = blocks_per_call(model)
        self._most_in_flight = STEPS_IN_FLIGHT * pages_for(model.capacity.usual_step)
        self._thread = Background("cache-writer")
        self._backlog: dict[tuple[int, bool], Unsaved] = {}  # by place, parents first
        self._calls: deque[tuple[Future[list[bytes]], list[Unsaved]]] = deque()
        self._in_flight: Counter[bool] = Counter({False: 0, True: 0})  # pages, and snapshots
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS

    @property
    def unsaved(self) -> int:
        """Any thread may ask."""
        return len(self._backlog) + self._in_flight.total()

    def add(self, job: Job, places: range) -> None:
        for index in filter(job.may_store, places):
            parent = job.keys[index - 1] if index else None
            self._queue(Unsaved(job.pages[index], job.keys[index], parent))

    def add_snapshots(self, snapshots: Iterable[Snapshot]) -> None:
        """After the pages that they follow."""
        for _, slot, key, likely in snapshots:
            self._queue(Unsaved(slot, snapshot_key(key), key, snapshot=True, likely=likely))

    def pump(self) -> None:
        while self._calls and self._calls[0][0].done():
            self._settle()
        if not self._backlog or time.monotonic() < self._retry_at:
            return
        if self._store.seed.done() and not self._store.seed.exception():
            while batch := self._next_batch():
                self._send(batch)

    def close(self, deadline: float) -> None:
        """Flush, until the deadline or the first failure."""
        errors, self._retry_at = self.errors, 0
        if self.unsaved:
            wait([self._store.seed], deadline - time.monotonic())
        self.pump()
        while self._calls and self.errors == errors and time.monotonic() < deadline:
            wait([self._calls[0][0]], deadline - time.monotonic())
            self.pump()
        self._thread.close()

    def _queue(self, unsaved: Unsaved) -> None:
        if self._backlog.get(unsaved.place) != unsaved:
            self._backlog.pop(unsaved.place, None)
            self._backlog[unsaved.place] = unsaved

    def _next_batch(self) -> list[Unsaved]:
        """Some pages or one snapshot, if there is room for them."""
        batch: list[Unsaved] = []
        while self._backlog:
            unsaved = next(iter(self._backlog.values()))
            if unsaved.snapshot:
                room = not batch and self._in_flight[True] < SNAPSHOTS_IN_FLIGHT
            else:
                room = len(batch) < min(
                    self._per_call, self._most_in_flight - self._in_flight[False]
                )
            if not room or (batch and batch[0].snapshot):
                break
            del self._backlog[unsaved.place]
            if self._still_there(unsaved):
                batch.append(unsaved)
        return batch

    def _still_there(self, unsaved: Unsaved) -> bool:
        """It may have been evicted while it waited."""
        if (slots := self._scheduler.slots) and unsaved.snapshot and unsaved.parent:
            return slots.pool.find(unsaved.parent) == unsaved.index
        return self._scheduler.pool.find(unsaved.key) == unsaved.index

    def _send(self, batch: list[Unsaved]) -> None:
        def arrays(unsaved: Unsaved) -> Page:
            if unsaved.snapshot:
                return {SNAPSHOT: self._model.read_snapshot(unsaved.index)}
            return self._model.read_page(unsaved.index)

        blocks = [Block(u.key, u.parent, arrays(u), u.likely) for u in batch]
        self._calls.append((self._thread.submit(partial(self._store.save, blocks)), batch))
        self._in_flight[batch[0].snapshot] += len(batch)

    def _settle(self) -> None:
        error = self._calls[0][0].exception()
        if error is None:
            call, batch = self._calls.popleft()
            self._in_flight[batch[0].snapshot] -= len(batch)
            self._drop_descendants(batch, call.result())
            self._retry_seconds = FIRST_RETRY_SECONDS
            return
        # Later calls may hold this one's children, so they all go again.
        for call, _ in self._calls:
            call.cancel()
        self._backlog = {u.place: u for _, batch in self._calls for u in batch} | self._backlog
        self._calls.clear()
        self._in_flight = Counter({False: 0, True: 0})
        if self._retry_seconds == FIRST_RETRY_SECONDS:
            log.warning("The prefix cache cannot save, and will keep trying: %s", error)
        self.errors += 1
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)

    def _drop_descendants(self, batch: list[Unsaved], refused: list[bytes]) -> None:
        """The store keeps no orphans, so copying the rest of a chain would be wasted."""
        if not refused:
            return
        lost = set(refused)
        sent = [u for _, later in self._calls for u in later]
        for unsaved in (*batch, *sent, *self._backlog.values()):
            if unsaved.parent in lost:
                lost.add(unsaved.key)
        self._backlog = {place: u for place, u in self._backlog.items() if u.key not in lost}
