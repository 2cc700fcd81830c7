"""Drafts from a smaller model.

Its KV pool has a page for each of the target's, under the same number. So it needs no allocator,
and finds a shared prefix where the target does.
"""

import logging
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.engine.drafts.costs import MOST_TOKENS
from moeray.workers.engine.drafts.drafter import Guess, Kept, likeliest
from moeray.workers.engine.job import Job
from moeray.workers.engine.keys import root_key
from moeray.workers.models.step import Model, Progress, Span

NEAR_TOKENS = 16  # a job that is no further behind catches up within its first guess
CATCH_UP_SHARE = 0.2  # of a step's time may follow it, for the jobs that are

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Standing:
    pages: int = 0  # leading pages that are right for good
    token_seconds: float | None = None  # what a token of its last chunk cost
    broken: bool = False


class ModelDrafter:
    def __init__(self, model: Model, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may have more padding or less."""
        self._model, self._vocab_size = model, vocab_size
        # What each page was computed from: the key of the text before it, and its own tokens.
        self._sources: dict[int, tuple[bytes | None, array[int]]] = {}
        self._progress: dict[Job, Standing] = {}
        self._spare_seconds = 0.0

    def follow(self, kept: Sequence[Kept], seconds: float) -> None:
        if len(kept) >= MOST_TOKENS:  # such a step has no room for drafts
            return
        self._spare_seconds += CATCH_UP_SHARE * seconds
        stops = {each.job: each.stop for each in kept if self._serves(each.job, 0)}
        for job in sorted(stops, key=lambda job: stops[job] - self._known(job)):
            if not self._catch_up(job, stops[job]):
                return
        self._spare_seconds = min(self._spare_seconds, 0)

    def extend(self, drafts: Mapping[Job, Sequence[int]]) -> dict[Job, Guess]:
        ranges = {}
        for job, draft in drafts.items():
            if self._serves(job, len(draft)):
                stop = len(job.tokens) + len(draft)
                if stop - (known := self._known(job, draft)) <= NEAR_TOKENS + 1:
                    ranges[job] = range(min(known, stop - 1), stop)
        return self._compute(ranges, drafts) if ranges else {}

    def forget(self, job: Job) -> None:
        self._progress.pop(job, None)

    def _serves(self, job: Job, drafted: int) -> bool:
        fits = len(job.tokens) + drafted <= self._model.capacity.context
        return fits and not self._progress.setdefault(job, Standing()).broken

    def _catch_up(self, job: Job, stop: int) -> bool:
        """Returns whether the spare time was enough."""
        progress = self._progress[job]
        while not progress.broken and stop - (start := self._known(job)) > NEAR_TOKENS:
            count = min(stop - start, self._model.capacity.step_tokens)
            affordable = NEAR_TOKENS if self._spare_seconds > 0 else 0
            if progress.token_seconds:
                affordable = int(self._spare_seconds / progress.token_seconds)
            if affordable < NEAR_TOKENS:
                return False
            count, started = min(count, affordable), time.perf_counter()
            self._compute({job: range(start, start + count)}, {})
            self._spare_seconds -= (spent := time.perf_counter() - started)
            progress.token_seconds = spent / count
        return True

    def _known(self, job: Job, draft: Sequence[int] = ()) -> int:
        """How many leading tokens have their KV in the job's pages."""
        progress = self._progress[job]
        place, same = progress.pages, 0
        while place < len(job.pages) and (same := self._same(job, draft, place)) == PAGE_TOKENS:
            place, same = place + 1, 0
        progress.pages = min(place, job.full_pages)  # a later one may yet be swapped for its twin
        return place * PAGE_TOKENS + same

    def _same(self, job: Job, draft: Sequence[int], place: int) -> int:
        source = self._sources.get(job.pages[place])
        if source is None or source[0] != key_before(job, place):
            return 0
        held, own = source[1], text_of(job, draft, place * PAGE_TOKENS, (place + 1) * PAGE_TOKENS)
        count = min(len(held), len(own))
        if held[:count] == own[:count]:
            return count
        return next(at for at in range(count) if held[at] != own[at])

    def _compute(
        self, ranges: Mapping[Job, range], drafts: Mapping[Job, Sequence[int]]
    ) -> dict[Job, Guess]:
        # A GPU replays a small step only if all of its tokens have logits.
        small = all(len(own) <= 2 for own in ranges.values())
        known, spans = self._model.spec.vocab_size, []
        for job, own in ranges.items():
            tokens = text_of(job, drafts.get(job, ()), own.start, own.stop)
            ids = [token if token < known else 0 for token in tokens]
            pages = job.pages[: pages_for(own.stop)]
            spans.append(Span(ids, own.start, pages, len(ids) if small else 1))
        ends, guesses = np.cumsum([span.logits for span in spans]).tolist(), {}
        step = Progress(spans, temperatures=[1] * ends[-1])
        logits = self._model.advance(step, self._model.spec.main_layers)
        assert logits is not None
        for (job, own), end in zip(ranges.items(), ends, strict=True):
            places = range(own.start // PAGE_TOKENS, pages_for(own.stop))
            if guess := likeliest(logits[end - 1], self._vocab_size):
                guesses[job] = guess
                for place in places:
                    start, stop = place * PAGE_TOKENS, min((place + 1) * PAGE_TOKENS, own.stop)
                    tokens = text_of(job, drafts.get(job, ()), start, stop)
                    self._sources[job.pages[place]] = key_before(job, place), tokens
            else:
                self._give_up(job, places)
        return guesses

    def _give_up(self, job: Job, places: range) -> None:
        log.warning("The draft model gave NaN or infinite logits, so a request goes on without it.")
        self._progress[job].broken = True
        for page in job.pages[places.start : places.stop]:
            self._sources.pop(page, None)
            arrays = self._model.read_page(page)
            self._model.write_page(page, {name: np.zeros_like(a) for name, a in arrays.items()})


def text_of(job: Job, draft: Sequence[int], start: int, stop: int) -> "array[int]":
    text, length = job.tokens[start:stop], len(job.tokens)
    text.extend(draft[max(0, start - length) : max(0, stop - length)])
    return text


def key_before(job: Job, place: int) -> bytes | None:
    """None if the page before ends in a draft."""
    if place == 0:
        return root_key(job.request.cache_salt)
    return job.keys[place - 1] if place <= len(job.keys) else None
