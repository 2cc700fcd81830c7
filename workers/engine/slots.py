"""Who holds which slot of a model's fixed state. No tensors, no I/O.

A running job has a slot of its own. A snapshot is a slot that is never written again, under the
key of the page that it follows. Each job also holds its latest one, so it loses less than a page
wherever it stops.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.job import Job
from moeray.workers.engine.pages import PagePool
from moeray.workers.engine.snapshot_places import WORTHWHILE_PAGES, SnapshotPlaces, shared_pages

SPARE_SLOTS = 2  # so that some prompt can always go on, and take a snapshot


class Snapshot(NamedTuple):
    place: int
    slot: int
    key: bytes
    likely: bool = False  # as `Block` has it


@dataclass(slots=True)
class Loan:
    """The slots of one span, as `Span` has them."""

    slot: int
    source: int | None = None
    snapshots: dict[int, int] = field(default_factory=dict)  # by place
    lasting: set[int] = field(default_factory=set)  # the places that are worth saving


@dataclass(slots=True)
class Holding:
    slot: int
    places: SnapshotPlaces
    latest: Snapshot | None = None
    kept: int = 0  # the place of the latest snapshot that lasts
    repeats_until: int = 0
    stale: bool = False  # `slot` does not hold the job's state, but `latest` does


def most_running(slots: int) -> int:
    return (slots - SPARE_SLOTS) // 2


class SlotPool:
    def __init__(self, count: int) -> None:
        self.pool = PagePool(count)
        self.unsaved: list[Snapshot] = []  # for whoever saves them to take
        self.loans: dict[Job, Loan] = {}  # until the step is committed
        self._held: dict[Job, Holding] = {}

    def admit(self, job: Job) -> None:
        """Where it parts from a running job, the first of the two to get there keeps a snapshot."""
        own = Holding(self.pool.allocate(), SnapshotPlaces(job.request))
        for other, theirs in self._held.items():
            shared = min(shared_pages(job.keys, other.keys), job.reusable_pages)
            if shared >= max(other.full_pages + 1, WORTHWHILE_PAGES):
                own.places.forks.add(shared)
                theirs.places.forks.add(shared)
        self._held[job] = own

    def release(self, job: Job) -> None:
        self.recall(job)
        held = self._held.pop(job)
        self.pool.release(held.slot)
        if latest := held.latest:
            if latest.place >= held.kept + WORTHWHILE_PAGES:
                self.unsaved.append(latest._replace(likely=True))
            self.pool.release(latest.slot)

    def deepest(self, job: Job, pages: int) -> int:
        """The last place up to `pages` at which the job could go on."""
        places = range(pages, job.full_pages, -1)
        found = (place for place in places if self.pool.find(job.keys[place - 1]) is not None)
        return next(found, job.full_pages)

    def resume(self, job: Job, place: int) -> None:
        """From the snapshot that `deepest` found."""
        held, slot = self._held[job], self.pool.find(key := job.keys[place - 1])
        assert slot is not None
        self.pool.share(slot)
        self._follow(held, Snapshot(place, slot, key))
        held.kept, held.stale = place, True

    def latest(self, job: Job) -> Snapshot | None:
        return self._held[job].latest

    def fork(self, job: Job, place: int) -> int:
        """Another prompt has gone this far with it. Returns how many more pages it thus repeats."""
        held = self._held[job]
        if place >= job.full_pages + WORTHWHILE_PAGES:
            held.places.forks.add(place)
        counted, held.repeats_until = (
            max(held.repeats_until, job.full_pages),
            max(held.repeats_until, place),
        )
        return max(place - counted, 0)

    def awaits(self, job: Job, other: Job) -> bool:
        """Whether `other` is on its way to a snapshot from which `job` could go on."""
        reach = min(shared_pages(job.keys, other.keys), job.reusable_pages)
        passed = max(job.full_pages, other.full_pages)
        return any(passed < place <= reach for place in self._held[other].places.forks)

    def lend(self, job: Job, stop: int, rewinds: bool, spare: int = 0) -> int:
        """Find the slots for a span up to `stop`. Returns how far it can go with those there are.

        A span that `rewinds` is a token and its draft, which need no copy to be taken back.
        Once it has one snapshot, it leaves `spare` slots to others.
        """
        held, start = self._held[job], job.computed
        at_latest = held.latest and held.latest.place * PAGE_TOKENS == start
        copies = held.stale or not (rewinds or start == 0)
        if not rewinds and self.pool.free < 1 + (copies and not at_latest):
            return start
        self.loans[job] = loan = Loan(held.slot)
        if copies and at_latest:
            assert held.latest
            loan.source, held.stale = held.latest.slot, True
        elif copies:
            loan.slot, loan.source = self.pool.allocate(), held.slot
        last = stop // PAGE_TOKENS
        if rewinds and last > job.full_pages and not (self.pool.free or copies):
            self._follow(held, None)  # a prompt has borrowed the spare slots
        for place in held.places.within(held.kept, job.full_pages, last):
            if self.pool.free <= (spare if loan.lasting else 0):
                return stop if rewinds else max(loan.lasting) * PAGE_TOKENS
            loan.snapshots[place] = self.pool.allocate()
            loan.lasting.add(place)
        passes = last > job.full_pages and last >= WORTHWHILE_PAGES
        if passes and last not in loan.snapshots and self.pool.free:
            loan.snapshots[last] = self.pool.allocate()
        return stop

    def commit(self, job: Job) -> None:
        """Its span counts, up to `job.computed`."""
        held, loan = self._held[job], self.loans.pop(job)
        if loan.slot != held.slot:
            self.pool.release(held.slot)
        held.slot, held.stale = loan.slot, False
        for place, slot in loan.snapshots.items():
            if place > job.full_pages:  # it follows a rejected guess
                self.pool.release(slot)
                continue
            key = job.keys[place - 1]
            snapshot = Snapshot(place, self.pool.settle(slot, key), key, place in held.places.forks)
            self._follow(held, snapshot)
            if place in loan.lasting:
                held.kept = place
                self.unsaved.append(snapshot)

    def recall(self, job: Job) -> None:
        """Its span does not count."""
        if loan := self.loans.pop(job, None):
            for slot in {loan.slot, *loan.snapshots.values()} - {self._held[job].slot}:
                self.pool.release(slot)

    def _follow(self, held: Holding, snapshot: Snapshot | None) -> None:
        """One that only marked how far the job had come gives way first, then one in a reply."""
        if old := held.latest:
            self.pool.release(old.slot, spent=old.place != held.kept)
            if old.place > held.places.prompt_end:
                self.pool.demote(old.slot)
        held.latest = snapshot
