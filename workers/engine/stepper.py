"""The engine's work, one step at a time, on one thread."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import accumulate

from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.engine.batch import Batch, Chunk
from moeray.workers.engine.drafts.drafter import Drafter, Kept
from moeray.workers.engine.drafts.speculator import Speculator
from moeray.workers.engine.encoder import Encoder, Need, Pixels, Tower, own_pixels
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Event, Finish, Stats
from moeray.workers.engine.outcomes import ending, events_of
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.engine.slots import SlotPool
from moeray.workers.engine.store.blocks import BlockStore
from moeray.workers.engine.store.embeddings import StoredEmbeddings
from moeray.workers.engine.store.restorer import Restorer
from moeray.workers.engine.store.saver import Saver
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.errors import ExpertsLoading, ExpertsUnavailable
from moeray.workers.models.images import SpanEmbeddings
from moeray.workers.models.pages import erase_from, shift_back
from moeray.workers.models.shortlist import Logits, all_finite
from moeray.workers.models.step import PAUSE_SECONDS, Model, Progress, Span

RECOVERY_SECONDS = 300.0
FAULTS_IN_A_ROW = 5  # after which the model, and not a request, is taken to be broken
RESTORE_SECONDS = 0.02  # the wait for the store when there is nothing to compute

log = logging.getLogger(__name__)


class Stepper:
    def __init__(
        self,
        model: Model,
        store: BlockStore | None = None,
        seed: Future[bytes] | None = None,
        reconnect: Callable[[], None] | None = None,
        recovery: float = RECOVERY_SECONDS,
        drafters: Sequence[Drafter] = (),
        clock: Callable[[], float] = time.perf_counter,
        tower: Tower | None = None,
        pixels: Pixels = own_pixels,
    ) -> None:
        spec, self._clock = model.spec, clock
        self.scheduler = Scheduler(model.capacity, spec.has_sequence_state, spec.main_layers)
        self.speculator = Speculator(drafters, self.scheduler) if drafters else None
        self._model = model
        self._reconnect, self._recovery = reconnect, recovery
        self._samplers: dict[Job, Sampler] = {}
        self._totals = Stats(pages=model.capacity.pages)
        self._faults = 0
        self._lost_at: float | None = None  # when the experts went away
        self._last_seconds = 0.0
        self._saver: Saver | None = None
        self._restorer: Restorer | None = None
        self._embeddings: StoredEmbeddings | None = None
        if store is not None:
            if seed is None:
                raise ValueError("A store needs a key seed.")
            seeded = SeededStore(store, seed)
            self._saver = Saver(model, self.scheduler, seeded)
            self._restorer = Restorer(model, self.scheduler, self._saver, seeded)
            self._embeddings = StoredEmbeddings(seeded) if tower else None
        self._encoder = tower and Encoder(
            tower, pixels, model.capacity, self.scheduler, self._embeddings
        )

    @property
    def busy(self) -> bool:
        return bool(self._samplers)

    def add(self, job: Job, sampler: Sampler) -> None:
        self._samplers[job] = sampler
        self.scheduler.add(job)
        self._totals.shifted_tokens += job.length - len(job.tokens)

    def cancel(self, job: Job) -> list[Event]:
        if job not in self._samplers or job.cancelled:
            return []
        if chunk := self.scheduler.paused_chunk(job):
            self.scheduler.wind_down(job, chunk)
            return [ending(job, "cancelled")]
        return self._end(job, "cancelled")

    def step(self) -> list[Event]:
        """A whole step, or some layers of a long one."""
        scheduler = self.scheduler
        if self._lost_at is not None and (error := call_hook(self._reconnect)):
            return self._wait_for_experts(error)
        for job in [j for j in self._samplers if j.cancelled and not scheduler.paused_chunk(j)]:
            self._remove(job)
        for job in [job for job in scheduler.running if job.overflows]:
            self._shift(job)
        self._admit()
        need = self._encoder.review() if self._encoder else None
        batch = None if need and scheduler.tower_leads() else scheduler.plan()
        self._last_seconds = RESTORE_SECONDS
        if not batch:
            return self._encode(self._encoder, need) if self._encoder else []
        try:
            if self.speculator:
                batch.chunks = self.speculator.propose(batch)
            logits = self._run(batch)
        except ExpertsUnavailable as error:
            log.warning("A step is void: %s", error)
            scheduler.drop(batch)
            self._totals.voided_steps += 1
            return self._wait_for_experts(error)
        except Exception as error:
            return self._fault(batch.chunks, error)
        self._lost_at = None
        if logits is None:
            return self._progress_of(batch)
        self._faults = 0
        self._totals.steps += 1
        scheduler.finish(batch)
        return self._conclude(batch, logits)

    def save(self) -> None:
        self._hand_over_snapshots()
        if self._saver:
            self._saver.pump()

    def close(self, deadline: float) -> None:
        for job in list(self.scheduler.running):  # their latest snapshots are worth saving too
            self._remove(job)
        self._hand_over_snapshots()
        if self._saver and self._restorer:
            self._restorer.close()
            self._saver.close(deadline)
        if self._embeddings:
            self._embeddings.close(deadline)

    def stats(self) -> Stats:
        """Any thread may call this."""
        scheduler = self.scheduler
        stats = replace(
            self._totals,
            running=sum(not job.cancelled for job in tuple(scheduler.running)),
            used_pages=scheduler.pool.size - scheduler.pool.free,
            preemptions=scheduler.preemptions,
            unresumable_tokens=scheduler.unresumable_tokens,
        )
        if self.speculator:
            stats.step_seconds += self.speculator.seconds
        if self._saver and self._restorer:
            stats.unsaved_pages = self._saver.unsaved
            stats.restored_tokens = self._restorer.tokens
            stats.store_errors = self._saver.errors + self._restorer.errors
        if self._embeddings:
            stats.unsaved_pages += self._embeddings.unsaved
            stats.store_errors += self._embeddings.errors
        stats.encoded_images = self._encoder.encoded if self._encoder else 0
        return stats

    def _encode(self, encoder: Encoder, need: Need | None) -> list[Event]:
        """The tower's turn."""
        if not need:
            encoder.wait()
            return []
        began = self._clock()
        failure = encoder.advance(need)
        self._last_seconds = self._clock() - began
        self.scheduler.measure(None, self._last_seconds)
        return self._end(need.job, "error", failure) if failure else []

    def _run(self, batch: Batch) -> Logits | None:
        """Its logits, or None if it has paused."""
        began = self._clock()
        batch.progress = progress = batch.progress or self._begin(batch.chunks)
        logits, layers, first = None, 1, progress.layer
        if not batch.pauses:
            logits = self._model.advance(progress, self._model.spec.main_layers)
        while logits is None and layers:
            logits = self._model.advance(progress, layers)
            # Layers differ, so it trusts their mean only for as many again.
            spent = self._clock() - began
            affordable = (PAUSE_SECONDS - spent) * progress.layer / (batch.seconds + spent + 1e-9)
            layers = max(0, min(int(affordable), progress.layer))
        self._last_seconds = self._clock() - began
        batch.seconds += self._last_seconds
        self._totals.step_seconds += self._last_seconds
        depth = self._model.spec.main_layers
        share = ((progress.layer if logits is None else depth) - first) / depth
        self._totals.prefilled_tokens += share * sum(c.tokens for c in batch.chunks if c.tokens > 1)
        self.scheduler.measure(batch, self._last_seconds)
        return logits

    def _begin(self, chunks: list[Chunk]) -> Progress:
        return Progress(
            [span_of(chunk, self.scheduler.slots, self._placed(chunk)) for chunk in chunks],
            temperatures=[
                self._samplers[c.job].temperature for c in chunks for _ in range(c.logits)
            ],
            meanwhile=partial(self._prepare_samplers, chunks),
        )

    def _placed(self, chunk: Chunk) -> SpanEmbeddings:
        return self._encoder.placed(chunk) if self._encoder and chunk.job.has_images_left else ()

    def _prepare_samplers(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.ends_prompt and not (chunk.job.cancelled or chunk.job.at_limit):
                self._samplers[chunk.job].prepare()

    def _progress_of(self, batch: Batch) -> list[Event]:
        """A long step can take minutes, so its layers count as a share of its tokens."""
        assert batch.progress
        chunk, model = batch.chunks[0], self._model
        job, share = chunk.job, batch.progress.layer / model.spec.main_layers
        if chunk.tokens <= model.capacity.step_tokens or job.cancelled:
            return []
        done = chunk.start + int(share * chunk.tokens)
        event = Event(job.request.id, cached_tokens=job.cached_tokens, computed=done)
        return [event] if job.request.reports_progress else []

    def _hand_over_snapshots(self) -> None:
        if slots := self.scheduler.slots:
            snapshots, slots.unsaved = slots.unsaved, []
            if self._saver:
                self._saver.add_snapshots(snapshots)

    def _shift(self, job: Job) -> None:
        assert job.context_shift
        dropped = job.context_shift.stride * PAGE_TOKENS
        for source, target in self.scheduler.shift(job, job.context_shift):
            arrays = self._model.read_page(source)
            shift_back(self._model.spec, arrays, dropped)
            self._model.write_page(target, arrays)
        self._totals.shifted_tokens += dropped
        self._forget(job)

    def _admit(self) -> None:
        admitted = self.scheduler.admit()
        for job in admitted:  # it may have been preempted
            self._forget(job)
        if self._restorer:
            for job in admitted:
                self._restorer.start(job)
            if self._restorer.busy:  # restoring gets as much time as computing does
                self._restorer.pump(min(self._last_seconds, PAUSE_SECONDS / 2))

    def _conclude(self, batch: Batch, logits: Logits) -> list[Event]:
        """The drafters see a step between its sampling and the sharing of its pages."""
        assert batch.progress
        chunks, spans = batch.chunks, batch.progress.spans
        failures, outcomes, kept, row = [], [], [], 0
        ends = accumulate(chunk.logits for chunk in chunks)
        for chunk, span, end in zip(chunks, spans, ends, strict=True):
            job, own = chunk.job, logits[end - chunk.logits : end]
            if all_finite(own):
                sampler = self._samplers[job]
                events = [] if job.cancelled else events_of(chunk, own, sampler, self._totals)
                stop = chunk.stop + max(0, len(events) - 1)
                outcomes.append((job, stop, events))
                snapshots = [each for each in span.snapshots if each[0] <= stop]
                kept.append(
                    Kept(job, chunk.start, stop, row, span.slot, snapshots, span.embeddings)
                )
            else:
                failures.append(chunk)
            row += chunk.end - chunk.start
        if self.speculator:
            self.speculator.learn(chunks, kept, batch.seconds)
        events = [event for chunk in failures for event in self._discard(chunk)]
        return events + [event for outcome in outcomes for event in self._commit(*outcome)]

    def _commit(self, job: Job, stop: int, events: list[Event]) -> list[Event]:
        """The rows of rejected guesses lie past `stop`, and are written again before they count."""
        filled = self.scheduler.commit(job, stop)
        if filled and self._saver:
            self._saver.add(job, filled)
        if job.cancelled or (events and events[-1].finish):
            self._remove(job)
        elif self._restorer and (not events or events[-1].token is None):
            # So that a damaged block or a slow moment costs only this chunk of the prompt.
            self._restorer.start(job, job.full_pages)
        return events

    def _discard(self, chunk: Chunk) -> list[Event]:
        """Zero a failed chunk's rows: a kernel that masks by multiplying would spread a NaN."""
        job, first = chunk.job, chunk.start // PAGE_TOKENS
        for place, page in enumerate(job.pages[first : pages_for(chunk.end)], first):
            arrays = self._model.read_page(page)
            erase_from(self._model.spec, arrays, max(0, chunk.start - place * PAGE_TOKENS))
            self._model.write_page(page, arrays)
        if chunk.draft and self.speculator:  # a wrong guess may be to blame
            self.speculator.doubt(job)
            return []
        reason = (
            f"The model gave NaN or infinite logits at token {chunk.stop}. "
            "Its weights may be damaged: check the checkpoint's files."
        )
        return self._end(job, "error", reason)

    def _end(self, job: Job, finish: Finish, error: str | None = None) -> list[Event]:
        self._remove(job)
        return [] if job.cancelled else [ending(job, finish, error)]

    def _remove(self, job: Job) -> None:
        self.scheduler.remove(job)
        del self._samplers[job]
        if self._encoder:
            self._encoder.forget(job)
        self._forget(job)
        if not self.busy:  # a later request gets its own time to wait
            self._lost_at = None

    def _forget(self, job: Job) -> None:
        if self.speculator:
            self.speculator.forget(job)

    def _wait_for_experts(self, error: ExpertsUnavailable) -> list[Event]:
        """Nothing was committed, so the next step does the same work again."""
        if self._lost_at is None or isinstance(error, ExpertsLoading):
            self._lost_at = self._clock()
        if self._clock() - self._lost_at < self._recovery:
            return []
        reason = f"The expert workers are not answering ({error}). See /health, then retry."
        return [
            end for job in list(self._samplers) for end in self._end(job, "unavailable", reason)
        ]

    def _fault(self, chunks: list[Chunk], error: Exception) -> list[Event]:
        self._faults += 1
        if self._faults == FAULTS_IN_A_ROW:
            raise error
        log.error("A step failed", exc_info=error)
        reason = f"The model failed: {error!r}"
        return [end for chunk in chunks for end in self._end(chunk.job, "error", reason)]


def span_of(chunk: Chunk, slots: SlotPool | None, embeddings: SpanEmbeddings) -> Span:
    job = chunk.job
    tokens = job.tokens[chunk.start : chunk.stop]
    tokens.extend(chunk.draft)
    pages = job.pages[: pages_for(chunk.end)]
    span = Span(tokens, chunk.start, pages, chunk.logits, grids=job.grids, embeddings=embeddings)
    if not slots:
        return span
    if job not in slots.loans:  # a stream's length is known only once it has its draft
        slots.lend(job, chunk.end, rewinds=True)
    loan = slots.loans[job]
    snapshots = [(place * PAGE_TOKENS, slot) for place, slot in loan.snapshots.items()]
    return replace(span, slot=loan.slot, source=loan.source, snapshots=snapshots, text=job.tokens)


def call_hook(hook: Callable[[], object] | None) -> ExpertsUnavailable | None:
    """A hook only tries to reach the experts. Returns why it could not."""
    try:
        if hook:
            hook()
    except ExpertsUnavailable as error:
        return error
    except Exception:
        log.exception("Reaching the expert workers failed")
    return None
