"""Fills a job's pages, and its slot, from the store, while other jobs run."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.engine.slots import SlotPool
from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.blocks import SNAPSHOT, Block, blocks_per_call
from moeray.workers.engine.store.saver import Saver
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.models.step import Model

# A job waits longer for the store the more prefill it stands to save.
PATIENCE_SECONDS = 2.0
PATIENCE_SECONDS_PER_TOKEN = 2e-4
LOADS_AT_ONCE = 3  # so that the disk works while other blocks are checked, sent and copied

Load: TypeAlias = Future[list[Block]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Read:
    call: Future[Any]
    deadline: float
    then: Callable[[Any], None]


def patience_for(job: Job) -> float:
    return PATIENCE_SECONDS + PATIENCE_SECONDS_PER_TOKEN * job.remaining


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

    def start(self, job: Job, first: int = 0, most: int = sys.maxsize) -> None:
        """Pause a job until the store has given what it has, of its pages `first` to `most`."""
        self._drop(job)
        stuck = self._overdue is not None and not self._overdue.done()
        if stuck or first >= (most := min(most, job.reusable_pages)) or not self._store.seed.done():
            return
        keys, needs_snapshot = job.keys[first:most], self._scheduler.slots is not None
        thought = job.request.first_thought // PAGE_TOKENS if needs_snapshot and not first else 0

        def match() -> tuple[int, int]:
            count = self._store.match(keys)
            if thought:  # a run of tool calls does not need that snapshot until its end
                self._store.last_snapshot(keys[: min(thought, count)])
            usable = self._store.last_snapshot(keys[:count]) if needs_snapshot else count
            return first + count, first + usable

        self._await(job, self._threads.submit(match), lambda found: self._matched(job, *found))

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
        self._reads[job] = Read(call, time.monotonic() + patience_for(job), then)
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

    def _matched(self, job: Job, stored: int, usable: int) -> None:
        """The store has that many of the job's pages, and could take it to the end of `usable`."""
        # It may have lost what the pool still has, and it keeps no orphans.
        self._saver.add(job, range(stored, job.found))
        if (slots := self._scheduler.slots) and (own := slots.latest(job)) and own.place > usable:
            self._saver.add_snapshots([own])
        job.seen = max(job.seen, stored)
        goal = max(usable, self._scheduler.resumable(job, stored))
        starts = range(job.found, goal, self._per_call)
        loads = (self._load(job.keys[at : min(at + self._per_call, goal)]) for at in starts)
        self._take(job, goal, deque(islice(loads, LOADS_AT_ONCE)), loads)

    def _load(self, keys: list[bytes]) -> Load:
        return self._threads.submit(lambda: self._store.load(keys))

    def _take(self, job: Job, goal: int, started: deque[Load], later: Iterator[Load]) -> None:
        """Copy in the loads in order, until one comes up short."""

        def loaded(blocks: list[Block]) -> None:
            if whole := len(blocks) == self._per_call:
                started.extend(islice(later, 1))
            try:
                for block in blocks:
                    self._model.write_page(job.pages[job.found], block.arrays)
                    self._scheduler.attach(job, job.found + 1)
            finally:
                self._resume(job)
            self._take(job, goal, started if whole else deque(), later)

        if started:
            self._await(job, started.popleft(), loaded)
        elif slots := self._scheduler.slots:
            self._take_snapshot(job, goal, slots)

    def _take_snapshot(self, job: Job, goal: int, slots: SlotPool) -> None:
        """Where it or a page before it proves to be damaged, an earlier one may still serve."""

        def loaded(blocks: list[Block]) -> None:
            if not blocks:
                return self.start(job, job.full_pages, goal - 1)
            if not slots.pool.free:  # until a paused step gives some back
                return self._await(job, self._threads.submit(lambda: blocks), loaded)
            slot = slots.pool.allocate()
            try:
                self._model.write_snapshot(slot, blocks[0].arrays[SNAPSHOT])
                slot = slots.pool.settle(slot, key)
            finally:
                slots.pool.release(slot)
            self._resume(job)

        if job.found < goal:
            self.start(job, job.full_pages, job.found)
        elif job.full_pages < goal:
            key = job.keys[goal - 1]
            self._await(job, self._threads.submit(lambda: self._store.load_snapshot(key)), loaded)

    def _resume(self, job: Job) -> None:
        before = job.computed
        self._scheduler.resume(job)
        self.tokens += job.computed - before
