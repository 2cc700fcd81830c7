"""The engine's work, one step at a time, on one thread."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.blocks import BlockStore
from moeray.workers.engine.job import Job, pages_for
from moeray.workers.engine.messages import Event, Finish, Score, Stats
from moeray.workers.engine.restorer import Restorer
from moeray.workers.engine.sampling import Floats, Sampler, logprobs
from moeray.workers.engine.saver import Saver
from moeray.workers.engine.scheduler import STALL_SECONDS, Chunk, Scheduler
from moeray.workers.engine.shift import shift_full_contexts
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.models.step import Model, Span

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
    ) -> None:
        self.scheduler = Scheduler(model.capacity)
        self._model = model
        self._reconnect, self._recovery = reconnect, recovery
        self._samplers: dict[Job, Sampler] = {}
        self._totals = Stats(pages=model.capacity.pages)
        self._faults = 0
        self._lost_at: float | None = None  # when the experts went away
        self._last_seconds = 0.0
        self._saver: Saver | None = None
        self._restorer: Restorer | None = None
        if store is not None:
            if seed is None:
                raise ValueError("A store needs a key seed.")
            self._saver = Saver(model, self.scheduler.pool, store, seed)
            self._restorer = Restorer(model, self.scheduler, self._saver, store, seed)

    @property
    def busy(self) -> bool:
        return bool(self._samplers)

    def add(self, job: Job, sampler: Sampler) -> None:
        self._samplers[job] = sampler
        self.scheduler.waiting.append(job)
        self._totals.shifted_tokens += job.length - len(job.tokens)

    def cancel(self, job: Job) -> list[Event]:
        return [self._end(job, "cancelled")] if job in self._samplers else []

    def step(self) -> list[Event]:
        if self._lost_at is not None and (error := call_hook(self._reconnect)):
            return self._wait_for_experts(error)
        self._totals.shifted_tokens += shift_full_contexts(self._model, self.scheduler)
        self._admit()
        chunks = self.scheduler.plan()
        self._last_seconds = RESTORE_SECONDS
        if not chunks:
            return []
        started = time.perf_counter()
        try:
            logits = self._model.forward([span_of(chunk) for chunk in chunks])
        except ExpertsUnavailable as error:
            log.warning("A step is void: %s", error)
            self._totals.voided_steps += 1
            return self._wait_for_experts(error)
        except Exception as error:
            return self._fault(chunks, error)
        self._last_seconds = time.perf_counter() - started
        self._lost_at, self._faults = None, 0
        self._totals.steps += 1
        self._totals.step_seconds += self._last_seconds
        self.scheduler.measure(chunks, self._last_seconds)
        ends = accumulate(chunk.logits for chunk in chunks)
        rows = [logits[end - chunk.logits : end] for chunk, end in zip(chunks, ends, strict=True)]
        return [event for event in map(self._conclude, chunks, rows) if event]

    def save(self) -> None:
        if self._saver:
            self._saver.pump()

    def close(self, deadline: float) -> None:
        if self._saver and self._restorer:
            self._restorer.close()
            self._saver.close(deadline)

    def stats(self) -> Stats:
        """Any thread may call this."""
        scheduler = self.scheduler
        stats = replace(
            self._totals,
            running=len(scheduler.running),
            used_pages=scheduler.pool.size - scheduler.pool.free,
            preemptions=scheduler.preemptions,
        )
        if self._saver and self._restorer:
            stats.unsaved_pages = self._saver.unsaved
            stats.restored_tokens = self._restorer.tokens
            stats.store_errors = self._saver.errors + self._restorer.errors
        return stats

    def _admit(self) -> None:
        admitted = self.scheduler.admit()
        if self._restorer:
            for job in admitted:
                self._restorer.start(job)
            if self._restorer.busy:  # restoring gets as much time as computing does
                self._restorer.pump(min(self._last_seconds, STALL_SECONDS / 2))

    def _conclude(self, chunk: Chunk, logits: Floats) -> Event | None:
        job = chunk.job
        if not (math.isfinite(logits.max()) and math.isfinite(logits.min())):
            self._scrub(chunk)
            return self._end(
                job,
                "error",
                f"The model gave NaN or infinite logits at token {chunk.stop}. "
                "Its weights may be damaged: check the checkpoint's files.",
            )
        request, scores = job.request, scores_of(chunk, logits)
        filled = self.scheduler.commit(job, chunk.stop)
        if filled and self._saver:
            self._saver.add(job, filled)
        if job.remaining:
            if self._restorer:  # so that a damaged block or a slow moment costs only this chunk
                self._restorer.start(job, job.full_pages)
            progress = Event(request.id, None, None, job.cached_tokens, computed=job.computed)
            wanted = scores or request.reports_progress
            return replace(progress, prompt_scores=scores) if wanted else None
        if job.length == len(request.prompt) + len(request.generated):
            self._totals.prompt_tokens += len(request.prompt)
            self._totals.cached_tokens += job.cached_tokens
        try:
            event = self._end(job, "length") if job.at_limit else self._generate(job, logits[-1])
        except Exception as error:
            log.exception("Sampling failed")
            return self._end(job, "error", f"Sampling failed: {error!r}")
        return replace(event, prompt_scores=scores) if scores else event

    def _generate(self, job: Job, logits: Floats) -> Event:
        request, sampler = job.request, self._samplers[job]
        token = sampler.choose(logits, job.length)
        if sampler.failure:
            return self._end(job, "error", sampler.failure)
        count = request.sampling.logprobs
        logprob, top = (None, ()) if count is None else logprobs(logits, token, count)
        self._totals.generated_tokens += 1
        if finish := job.append(token):
            self._end(job, finish)
        return Event(request.id, token, finish, job.cached_tokens, logprob, top)

    def _end(self, job: Job, finish: Finish, error: str | None = None) -> Event:
        self.scheduler.remove(job)
        del self._samplers[job]
        if not self.busy:  # a later request gets its own time to wait
            self._lost_at = None
        return Event(job.request.id, None, finish, job.cached_tokens, error=error)

    def _scrub(self, chunk: Chunk) -> None:
        """Zero a failed chunk's pages: a kernel that masks by multiplying would spread a NaN."""
        for page in chunk.job.pages[chunk.start // PAGE_TOKENS : pages_for(chunk.stop)]:
            arrays = self._model.read_page(page)
            self._model.write_page(page, {name: np.zeros_like(a) for name, a in arrays.items()})

    def _wait_for_experts(self, error: ExpertsUnavailable) -> list[Event]:
        """Nothing was committed, so the next step does the same work again."""
        self._lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - self._lost_at < self._recovery:
            return []
        reason = f"The expert workers are not answering ({error}). See /health, then retry."
        return [self._end(job, "unavailable", reason) for job in list(self._samplers)]

    def _fault(self, chunks: list[Chunk], error: Exception) -> list[Event]:
        self._faults += 1
        if self._faults == FAULTS_IN_A_ROW:
            raise error
        log.error("A step failed", exc_info=error)
        return [self._end(chunk.job, "error", f"The model failed: {error!r}") for chunk in chunks]


def span_of(chunk: Chunk) -> Span:
    job = chunk.job
    tokens = job.tokens[chunk.start : chunk.stop]
    return Span(tokens, chunk.start, job.pages[: pages_for(chunk.stop)], chunk.logits)


def scores_of(chunk: Chunk, logits: Floats) -> list[Score]:
    job = chunk.job
    return [
        logprobs(row, job.tokens[position + 1], job.request.sampling.logprobs or 0)
        for position, row in enumerate(logits, chunk.stop - len(logits))
        if position in job.unscored
    ]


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
