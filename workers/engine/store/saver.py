"""Copies full pages to the store, without ever waiting for it."""

import logging
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from moeray.kernels.ops import pages_for
from moeray.workers.engine.job import Job
from moeray.workers.engine.pages import PagePool
from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.blocks import Block, blocks_per_call
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.models.step import Model

STEPS_IN_FLIGHT = 4  # more than one, so that a backlog shrinks even during a long prefill
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Unsaved:
    page: int
    key: bytes
    parent: bytes | None


class Saver:
    """A page waits in the pool for its turn, so the copies never exceed a few steps' KV."""

    def __init__(self, model: Model, pool: PagePool, store: SeededStore) -> None:
        self.errors = 0
        self._model, self._pool, self._store = model, pool, store
        self._per_call = blocks_per_call(model)
        self._most_in_flight = STEPS_IN_FLIGHT * pages_for(model.capacity.step_tokens)
        self._thread = Background("cache-writer")
        self._backlog: dict[int, Unsaved] = {}  # by page, parents first
        self._calls: deque[tuple[Future[list[bytes]], list[Unsaved]]] = deque()
        self._in_flight = 0
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS

    @property
    def unsaved(self) -> int:
        return len(self._backlog) + self._in_flight

    def add(self, job: Job, places: range) -> None:
        for index in filter(job.may_store, places):
            parent = job.keys[index - 1] if index else None
            unsaved = Unsaved(job.pages[index], job.keys[index], parent)
            if self._backlog.get(unsaved.page) != unsaved:
                self._backlog.pop(unsaved.page, None)
                self._backlog[unsaved.page] = unsaved

    def pump(self) -> None:
        while self._calls and self._calls[0][0].done():
            self._settle()
        if not self._backlog or time.monotonic() < self._retry_at:
            return
        if self._store.seed.done() and not self._store.seed.exception():
            while self._backlog and self._in_flight < self._most_in_flight:
                self._send(min(self._per_call, self._most_in_flight - self._in_flight))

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

    def _send(self, count: int) -> None:
        batch: list[Unsaved] = []
        while self._backlog and len(batch) < count:
            unsaved = self._backlog.pop(next(iter(self._backlog)))
            if self._pool.find(unsaved.key) == unsaved.page:  # or it was evicted while it waited
                batch.append(unsaved)
        if batch:
            blocks = [Block(u.key, u.parent, self._model.read_page(u.page)) for u in batch]
            self._calls.append((self._thread.submit(partial(self._store.save, blocks)), batch))
            self._in_flight += len(batch)

    def _settle(self) -> None:
        error = self._calls[0][0].exception()
        if error is None:
            call, batch = self._calls.popleft()
            self._in_flight -= len(batch)
            self._drop_descendants(batch, call.result())
            self._retry_seconds = FIRST_RETRY_SECONDS
            return
        # Later calls may hold this one's children, so they all go again.
        for call, _ in self._calls:
            call.cancel()
        self._backlog = {u.page: u for _, batch in self._calls for u in batch} | self._backlog
        self._calls.clear()
        self._in_flight = 0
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
        self._backlog = {page: u for page, u in self._backlog.items() if u.key not in lost}
