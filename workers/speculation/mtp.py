"""Drafts from the checkpoint's own multi-token prediction layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from moeray.kernels.ops import pages_for
from moeray.workers.engine.drafts.drafter import Guess, Kept, likeliest
from moeray.workers.engine.job import Job
from moeray.workers.models.mtp import MtpLayer
from moeray.workers.models.shortlist import Floats
from moeray.workers.models.step import Span


class MtpDrafter:
    """A `Drafter`. All that outlasts a draft is in the pages or slots, and goes with them."""

    def __init__(self, layer: MtpLayer) -> None:
        self._layer = layer
        self._hidden: dict[Job, Floats] = {}  # what goes with each job's last guess
        self._latest: dict[Job, Kept] = {}

    def follow(self, kept: Sequence[Kept], seconds: float) -> None:
        self._latest.update({k.job: k for k in kept})
        # A long step has had each of its chunks followed, while that was in the buffers.
        if kept and kept[0].stop - kept[0].start <= self._layer.step_tokens:
            spans = [self._span(k.job, k.job.tokens[k.start : k.stop], k.start, k) for k in kept]
            self._layer.follow(spans, [k.row for k in kept])

    def extend(self, drafts: Mapping[Job, Sequence[int]]) -> Mapping[Job, Guess]:
        if not (jobs := [job for job in drafts if self._ready(job)]):
            return {}
        spans, states = zip(*(self._input(job, drafts[job]) for job in jobs), strict=True)
        logits, after = self._layer.guess(spans, np.stack(states), shortlists=True)
        self._hidden.update(zip(jobs, after, strict=True))
        guesses = ((job, likeliest(logits[row])) for row, job in enumerate(jobs))
        return {job: guess for job, guess in guesses if guess}

    def forget(self, job: Job) -> None:
        self._hidden.pop(job, None)
        self._latest.pop(job, None)

    def _ready(self, job: Job) -> bool:
        """A job that resumes from a snapshot has no slot of its own until its first step."""
        if not self._layer.uses_slots:
            return job.computed > 0
        return job in self._latest and self._latest[job].stop == job.computed

    def _input(self, job: Job, draft: Sequence[int]) -> tuple[Span, Floats]:
        """The model's own state starts a draft, and the layer's stands in for it from there."""
        if draft:
            return self._span(job, draft[-1:], job.computed + len(draft)), self._hidden[job]
        state = self._layer.hidden_before(job.computed, job.pages)
        return self._span(job, job.tokens[-1:], job.computed), state

    def _span(self, job: Job, tokens: Sequence[int], start: int, kept: Kept | None = None) -> Span:
        pages = job.pages[: pages_for(start + len(tokens))]
        slot = self._latest[job].slot if job in self._latest else 0
        span = Span(tokens, start, pages, slot=slot, grids=job.grids)
        return replace(span, snapshots=kept.snapshots, embeddings=kept.embeddings) if kept else span
