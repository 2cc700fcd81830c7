"""Which tokens the next step computes, and in which pages. No tensors, no I/O, no clock."""

import math
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Sequence

from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.engine.batch import Batch, Chunk
from moeray.workers.engine.chunk_costs import ChunkCosts
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.engine.job import Job, by_precedence
from moeray.workers.engine.pages import PagePool
from moeray.workers.engine.slots import SlotPool, most_running
from moeray.workers.engine.snapshot_places import prompt_place, shared_pages
from moeray.workers.models.step import Capacity

STREAMS_SHARE = 0.25  # of the time, while there are prompts to compute
JOINING_WORK = 33  # prompts with no more than this left share the streams' step
MOST_PAUSED = 4  # steps, each of which keeps a copy of its residual
MOST_LONG = 2  # of those
LONG_STEP_SPARES = 5  # slots that a long step leaves, so that a short request can pass it


class Scheduler:
    """A job gets its whole prompt's pages when admitted.

    Room goes by precedence. A job may pass one that does not fit yet, but gives way once
    that is all the other needs, so nobody starts later for having been passed.
    """

    def __init__(self, capacity: Capacity, has_slots: bool = False, layers: int = 1) -> None:
        self.pool = PagePool(capacity.pages)
        self.waiting: list[Job] = []
        self.running: list[Job] = []  # by precedence
        self.paused: list[Batch] = []
        self.costs = ChunkCosts(layers)
        self.preemptions = 0
        self._step_tokens, self._step_logits = capacity.usual_step, capacity.step_logits
        self._step_at, self._long_step_tokens = capacity.step_at, capacity.long_step_tokens
        self.max_spans = min(capacity.step_spans, capacity.step_logits, capacity.step_tokens)
        self.max_running = self.max_spans
        self.slots = SlotPool(capacity.slots) if has_slots else None
        if has_slots:
            self.max_running = min(self.max_running, most_running(capacity.slots))
        self.unresumable_tokens = 0
        self._refused: set[Job] = set()  # not worth sizing again until pages change hands
        self._owed_seconds = 0.0  # to the streams

    def add(self, job: Job) -> None:
        if self.slots and job.request.max_tokens == 0:  # it is only after its prompt's snapshot
            job.most_reused = prompt_place(len(job.request.prompt))
        self.waiting.append(job)

    def admit(self) -> list[Job]:
        if self._refused.issuperset(self.waiting):
            return []
        order = by_precedence([*self.running, *self.waiting])
        places = {job: place for place, job in enumerate(order)}
        self.running.sort(key=places.__getitem__)
        admitted = []
        for job in sorted(self.waiting, key=places.__getitem__):
            seniors = bisect(self.running, places[job], key=places.__getitem__)
            if job in self._refused or not self._fits(job, self.running[seniors:]):
                self._refused.add(job)
                continue
            while not self._fits(job):
                self._preempt(self.running[-1])
            self._reserve(job)
            self.waiting.remove(job)
            self.running.insert(seniors, job)
            admitted.append(job)
        return admitted

    def plan(self) -> Batch | None:
        """A token for each stream, or a turn for the prompt with the least work left."""
        self._recall_loans()
        self._grow()
        self._recall_loans()  # a job that it preempts takes its whole paused step with it
        busy = self.paused_jobs()
        ready = [job for job in self.running if not (job.waits or job.cancelled or job in busy)]
        streams = [
            Chunk(job, job.computed, job.computed + 1) for job in ready if job.remaining == 1
        ]
        prompts = sorted((job for job in ready if job.remaining > 1), key=lambda job: job.work_left)
        if not self.paused and sum(job.work_left for job in prompts) <= JOINING_WORK:
            encoding = any(job.awaits_images for job in self.running)
            self._owed_seconds = max(self._owed_seconds, 0) if encoding else 0
            chunks = streams + self._chunks(prompts, len(streams))
            return Batch(chunks) if chunks else None
        if streams and self._owed_seconds > 0:
            return Batch(streams)
        work_left = {batch: self._least_work(batch, prompts) for batch in self.paused}
        if first := min(work_left, key=work_left.__getitem__, default=None):
            prompts = [job for job in prompts if job.work_left < work_left[first]]
        if unwanted := [b for b in self._in_the_way(prompts) if work_left[b] == math.inf]:
            self.drop(unwanted[-1])
            return self.plan()
        if len(self.paused) >= MOST_PAUSED:
            prompts = []
        if chunks := self._chunks(prompts, beside_streams=bool(streams)):
            self.paused.append(first := Batch(chunks, pauses=True))
        return first or (Batch(streams) if streams else None)

    def tower_leads(self) -> bool:
        """Whether the next turn is the tower's. It ranks as the first prompt that waits for it."""
        others = [other for other in self.running if not (other.waits or other.cancelled)]
        if self._owed_seconds > 0 and any(other.remaining == 1 for other in others):
            return False
        least = min(job.work_left for job in self.running if job.awaits_images)
        return all(least <= other.work_left for other in others if other.remaining > 1)

    def measure(self, batch: Batch | None, seconds: float) -> None:
        """A batch, or else the tower, has had a turn of that length."""
        if batch and not batch.pauses:
            self._owed_seconds -= seconds
        elif any(job.remaining == 1 and not job.waits for job in self.running):
            self._owed_seconds += seconds * STREAMS_SHARE / (1 - STREAMS_SHARE)
        else:
            self._owed_seconds = 0

    def finish(self, batch: Batch) -> None:
        """Its last layer is done, and its chunks are about to be committed."""
        self.drop(batch)
        if batch.pauses and len(batch.chunks) == 1:
            [chunk] = batch.chunks
            self.costs.measure(chunk.job, chunk.tokens, batch.seconds)

    def drop(self, batch: Batch) -> None:
        if batch in self.paused:
            self.paused.remove(batch)
            if self.slots:  # it may have borrowed the last ones
                self._refused.clear()

    def paused_chunk(self, job: Job) -> Chunk | None:
        return next((c for batch in self.paused for c in batch.chunks if c.job is job), None)

    def wind_down(self, job: Job, chunk: Chunk) -> None:
        """A cancelled job's paused step goes on when nothing else has to.

        Otherwise a client whose timeout is shorter than a step would never get any further.
        """
        job.cancelled, job.arrival = True, sys.maxsize
        while len(job.pages) > pages_for(chunk.stop):
            self.pool.release(job.pages.pop())
        self._refused.clear()

    def make_room(self, job: Job, drafted: int) -> bool:
        """Give a job pages for a draft, if no other job has to yield them."""
        if len(job.tokens) + drafted > len(job.pages) * PAGE_TOKENS:
            if not self.pool.free:
                return False
            job.pages.append(self.pool.allocate())
        return True

    def commit(self, job: Job, computed: int) -> range:
        """Count KV that a step put in the job's pages. Returns the places of those it filled."""
        filled = range(job.full_pages, computed // PAGE_TOKENS)
        job.advance(computed, reused=False)
        self.attach(job, filled.stop)
        if self.slots:
            self.slots.commit(job)
        return filled

    def attach(self, job: Job, pages: int) -> None:
        """Share the job's pages up to that many, which hold their KV or have twins that do."""
        for index in range(job.found, pages):
            key = job.keys[index : index + 1]
            self._refused -= {o for o in self._refused if o.keys[index : index + 1] == key}
            job.pages[index] = self.pool.settle(job.pages[index], job.keys[index])
            job.found += 1

    def resumable(self, job: Job, pages: int) -> int:
        """How many of that many pages the job could skip, if it had them."""
        return self.slots.deepest(job, pages) if self.slots else pages

    def resume(self, job: Job) -> None:
        """Skip as many of the pages that were found as it can."""
        if (place := self.resumable(job, job.found)) > job.full_pages:
            if self.slots:
                self.slots.resume(job, place)
            job.advance(place * PAGE_TOKENS, reused=True)

    def remove(self, job: Job) -> None:
        """Its request has had a turn, so its choices that still wait go to the back."""
        self._release(job)
        for other in self.waiting if job.request.group else ():
            if other.request.group == job.request.group:
                other.arrive_again()

    def _release(self, job: Job) -> None:
        (self.running if job.running else self.waiting).remove(job)
        for batch in [b for b in self.paused if any(c.job is job for c in b.chunks)]:
            self.paused.remove(batch)
            for chunk in batch.chunks:  # its next chunk may reach images that this one did not
                chunk.job.awaits_images = chunk.job.has_images_left
        if job.running and self.slots:
            self.slots.release(job)
        self._give_back(job, 0)
        job.computed = job.seen = 0
        job.running = job.restoring = job.awaits_images = False
        self._refused.clear()

    def shift(self, job: Job, context_shift: ContextShift) -> list[tuple[int, int]]:
        """Drop a stride from a full context. The caller must make the (from, to) moves in order.

        Others may hold a page or want it later, so none is changed where it lies.
        """
        first = context_shift.kept + context_shift.stride
        computed, moved = job.computed - context_shift.stride * PAGE_TOKENS, job.pages[first:]
        if sum(self.pool.holders[page] > 1 for page in moved) > self.pool.free:
            self._preempt(job)  # no room for the copies, so what is kept is computed again
            job.shift(context_shift)
            return []
        moves = []
        for page in reversed(moved):
            self.pool.release(page)
            moves.append((page, self.pool.allocate()))
        for page in reversed(job.pages[context_shift.kept : first]):
            self.pool.release(page)
        del job.pages[context_shift.kept :]
        job.pages.extend(to for _, to in reversed(moves))
        self._refused.clear()
        job.shift(context_shift)
        job.computed, job.found = context_shift.kept * PAGE_TOKENS, context_shift.kept
        self.commit(job, computed)
        return moves

    def _give_back(self, job: Job, kept: int) -> None:
        while len(job.pages) > kept:  # last first, so that the pool evicts a prefix from its end
            self.pool.release(job.pages.pop())
        job.found = kept

    def _recall_loans(self) -> None:
        """Those of steps that did not count."""
        if self.slots:
            for job in self.slots.loans.keys() - self.paused_jobs():
                self.slots.recall(job)

    def _in_the_way(self, prompts: Sequence[Job]) -> list[Batch]:
        """The paused steps of which one must go, for the first prompt to get the step it needs."""
        if prompts and len(self.paused) >= MOST_PAUSED:
            return self.paused
        long = self._long_steps()
        return long if prompts and self._is_long(prompts[0]) and len(long) >= MOST_LONG else []

    def _long_steps(self) -> list[Batch]:
        return [batch for batch in self.paused if batch.chunks[0].tokens > self._step_tokens]

    def _is_long(self, job: Job) -> bool:
        return min(job.remaining, self._long_step_tokens) > self._step_tokens and not job.unscored

    def _least_work(self, batch: Batch, prompts: Sequence[Job]) -> float:
        """That is left to any request which is in a paused step, or waits for its pages."""
        own = [chunk.job for chunk in batch.chunks if not chunk.job.cancelled]
        waiting = [job for job in prompts if self._would_repeat(job, batch.chunks)]
        return min((job.work_left for job in (*own, *waiting)), default=math.inf)

    def paused_jobs(self) -> set[Job]:
        return {chunk.job for batch in self.paused for chunk in batch.chunks}

    def _chunks(
        self, prompts: Sequence[Job], streams: int = 0, beside_streams: bool = False
    ) -> list[Chunk]:
        """A chunk of the first prompt, and any others whose ends would not keep it waiting long."""
        chunks: list[Chunk] = []
        under_way = [chunk for batch in self.paused for chunk in batch.chunks]
        tokens, work = 0, 0.0
        # Beyond the one that each job may need.
        spare_logits = self._step_logits - streams - len(prompts)
        for job in prompts:
            self.reuse(job)
            if self._would_repeat(job, under_way + chunks):
                continue
            usual = self._step_tokens - streams
            alone = not (chunks or streams) and len(self._long_steps()) < MOST_LONG
            most = self._step_at(job.computed) if alone else usual
            if alone and self._is_long(job):
                most = self._long_step_tokens  # also beside streams: its cost is mostly fixed
            elif beside_streams:
                most = self.costs.beside_streams(job, usual, most)
            count = min(job.remaining, most - tokens)
            if count <= 0 or (
                chunks and (count < job.remaining or work + job.work_left > self._step_tokens)
            ):
                break
            if job.unscored:
                count = min(count, job.unscored.start - job.computed + 1 + spare_logits)
            if self.slots:
                spare = LONG_STEP_SPARES * (count > self._step_tokens)
                count = self.slots.lend(job, job.computed + count, False, spare) - job.computed
            if count:
                chunks.append(Chunk(job, job.computed, job.computed + count))
                spare_logits -= chunks[-1].logits - 1
                tokens, work = tokens + count, work + job.work_left
        return chunks

    def _worth_waiting_for(self, job: Job, chunk: Chunk) -> bool:
        """A long step is not, if it would save less than an ordinary one."""
        if chunk.tokens <= self._step_at(chunk.start):
            return True
        shared = shared_pages(job.keys, chunk.job.keys) - job.full_pages
        return shared * PAGE_TOKENS >= self._step_tokens

    def _would_repeat(self, job: Job, chunks: Sequence[Chunk]) -> bool:
        """Whether those compute what the job needs next, and could then reuse."""
        place = job.full_pages
        chunks = [chunk for chunk in chunks if self._worth_waiting_for(job, chunk)]
        if self.slots and any(self.slots.awaits(job, chunk.job) for chunk in chunks):
            return True
        return place < job.reusable_pages and any(
            chunk.job.full_pages <= place < pages_for(chunk.stop)
            and chunk.job.keys[place : place + 1] == [job.keys[place]]
            and (chunk.job.cancelled or not self.slots)
            for chunk in chunks
        )

    def _preempt(self, job: Job) -> None:
        self._release(job)
        self.waiting.append(job)
        self.preemptions += 1

    def _pooled(self, job: Job) -> list[int]:
        """The pages in the pool that continue the job."""
        pages = []
        for index in range(job.found, job.reusable_pages):
            if (page := self.pool.find(job.keys[index])) is None:
                break
            pages.append(page)
        return pages

    def _fits(self, job: Job, leaving: Sequence[Job] = ()) -> bool:
        if len(self.running) - len(leaving) >= self.max_running:
            return False
        if self.slots and not (leaving or self.slots.pool.free):  # paused steps have them
            return False
        holders, released = self.pool.holders, Counter(p for other in leaving for p in other.pages)
        freed = sum(holders[page] == count for page, count in released.items())
        pooled = self._pooled(job)
        usable = pooled[: self.resumable(job, len(pooled))]
        shared = sum(holders[page] > released[page] for page in usable)
        return pages_for(len(job.tokens)) - shared <= self.pool.free + freed

    def _reserve(self, job: Job) -> None:
        pooled, needed = self._pooled(job), pages_for(len(job.tokens))
        for page in pooled:
            self.pool.share(page)
        job.pages.extend(pooled + [self.pool.allocate() for _ in range(needed - len(pooled))])
        job.running, job.found = True, len(pooled)
        if self.slots:
            self.slots.admit(job)
        self.resume(job)

    def reuse(self, job: Job) -> None:
        """Skip pages that others have filled since the job was admitted."""
        self.attach(job, self.resumable(job, job.found + len(self._pooled(job))))
        self.resume(job)

    def _go_without_snapshot(self, job: Job, slots: SlotPool) -> None:
        """Pages beyond the last snapshot are computed again, and shared ones cannot be written."""
        self.unresumable_tokens += slots.fork(job, max(job.seen, job.found)) * PAGE_TOKENS
        if job.found > job.full_pages:
            self._give_back(job, job.full_pages)

    def _grow(self) -> None:
        """Give a page to each job that has outgrown its own, at the cost of the last in line."""
        for job in self.running:  # only the list's end is ever removed
            if job.cancelled:
                continue
            if self.slots and not job.restoring:
                self._go_without_snapshot(job, self.slots)
            while job.running and len(job.tokens) > len(job.pages) * PAGE_TOKENS:
                if self.pool.free:
                    job.pages.append(self.pool.allocate())
                else:
                    self._preempt(self.running[-1])
