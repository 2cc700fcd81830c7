"""Fills a job's pages from the store, while other jobs run."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.blocks import Block, blocks_per_call
from moeray.workers.engine.store.saver import Saver
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.models.step import Model

# A job waits longer for the store the more prefill it stands to save.
PATIENCE_SECONDS = 2.0
PATIENCE_SECONDS_PER_TOKEN = 2e-4
LOADS_AT_ONCE = 3  # so that the disk works while other blocks are checked, sent and copied

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Read:
    call: Future[Any]
    deadline: float
    then: Callable[[Any], None]


class Restorer:
    def __init__(
        self, model: Model, scheduler: Scheduler, saver: Saver, store: SeededStore
    ) -> None:
        self.errors = 0
        self.tokens = 0
        self._model, self._scheduler, self._saver = model, scheduler, saver
        self._store = store
        self._per_call = blocks_per_call(model)
        self._threads = Background("cache-reader", LOADS_AT_ONCE)
        self._reads: dict[Job, Read] = {}
        self._overdue: Future[Any] | None = None  # done once the store answers again

    @property
    def busy(self) -> bool:
        return bool(self._reads)

    def start(self, job: Job, first: int = 0) -> None:
        """Pause a job until the store has given what it has, from the page at `first` on."""
        self._drop(job)
        stuck = self._overdue is not None and not self._overdue.done()
        if stuck or first >= job.reusable_pages or not self._store.seed.done():
            return
        keys = job.keys[first : job.reusable_pages]
        match = self._threads.submit(lambda: self._store.match(keys))
        self._await(job, match, lambda stored: self._matched(job, first + stored))

    def pump(self, seconds: float) -> None:
        """Take in what has arrived, and what arrives within `seconds`."""
        until = time.monotonic() + seconds
        while self._reads:
            calls = [read.call for read in self._reads.values()]
            wait(calls, until - time.monotonic(), FIRST_COMPLETED)
            for job, read in list(self._reads.items()):
                if not job.restoring:  # it has ended, or was preempted
                    self._drop(job)
                elif read.call.done() or time.monotonic() > read.deadline:
                    self._settle(job, read)
            if time.monotonic() >= until:
                break

    def close(self) -> None:
        self._threads.close()

    def _await(self, job: Job, call: Future[Any], then: Callable[[Any], None]) -> None:
        patience = PATIENCE_SECONDS + PATIENCE_SECONDS_PER_TOKEN * job.remaining
        self._reads[job] = Read(call, time.monotonic() + patience, then)
        job.restoring = True

    def _drop(self, job: Job) -> None:
        job.restoring = False
        self._reads.pop(job, None)

    def _settle(self, job: Job, read: Read) -> None:
        if not read.call.done():
            self._overdue = read.call
        self._drop(job)
        try:
            read.then(read.call.result(timeout=0))
        except Exception as error:
            self._drop(job)
            self.errors += 1
            log.warning("The cache folder gave no answer, so a chunk is computed: %r", error)

    def _matched(self, job: Job, stored: int) -> None:
        # The store may have lost pages that the pool still has, and it keeps no orphans.
        self._saver.add(job, range(stored, job.full_pages))
        starts = range(job.full_pages, stored, self._per_call)
        loads = (self._load(job.keys[at : min(at + self._per_call, stored)]) for at in starts)
        self._take(job, deque(islice(loads, LOADS_AT_ONCE)), loads)

    def _load(self, keys: list[bytes]) -> Future[list[Block]]:
        return self._threads.submit(lambda: self._store.load(keys))

    def _take(
        self, job: Job, started: deque[Future[list[Block]]], later: Iterator[Future[list[Block]]]
    ) -> None:
        """Copy in the loads in order, until one comes up short."""

        def loaded(blocks: list[Block]) -> None:
            if len(blocks) == self._per_call:
                started.extend(islice(later, 1))
                self._take(job, started, later)
            for block in blocks:
                self._model.write_page(job.pages[job.full_pages], block.arrays)
                self._scheduler.commit(job, (job.full_pages + 1) * PAGE_TOKENS, reused=True)
                self.tokens += PAGE_TOKENS

        if started:
            self._await(job, started.popleft(), loaded)
