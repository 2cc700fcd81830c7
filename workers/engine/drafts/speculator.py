"""Whose guesses to verify for each stream, and how many: those that give most tokens per second."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from moeray.workers.engine.batch import Batch, Chunk
from moeray.workers.engine.drafts.costs import MOST_TOKENS, Costs
from moeray.workers.engine.drafts.drafter import Drafter, Kept
from moeray.workers.engine.drafts.source import Draft, Source
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import Scheduler

PROBE_SHARE = 0.01  # of the time may go to a source's guesses that only measure its odds

log = logging.getLogger(__name__)


class Speculator:
    """Every drafter follows every step, so any of them can make the next draft."""

    def __init__(self, drafters: Sequence[Drafter], scheduler: Scheduler) -> None:
        self.sources, self.costs = [Source(drafter) for drafter in drafters], Costs()
        self.seconds = 0.0  # spent in the drafters
        self._scheduler = scheduler
        self._most_tokens = min(MOST_TOKENS, scheduler.max_spans)
        self._doubted: set[Job] = set()
        # Of the step in progress: each source's draft for each stream, and the calls that it took.
        self._drafts: list[tuple[Draft, ...]] = []
        self._rounds: Counter[Source] = Counter()

    def propose(self, batch: Batch) -> list[Chunk]:
        """Its chunks, with drafts if they are all streams' and those are likely to pay."""
        chunks = batch.chunks
        self._drafts, self._rounds, room = [], Counter(), self._most_tokens - len(chunks)
        if room <= 0 or batch.pauses or any(chunk.job.remaining > 1 for chunk in chunks):
            return chunks
        longest = {c.job: min(room, c.job.draftable) * (c.job not in self._doubted) for c in chunks}
        self._drafts = [tuple(Draft(s, *each) for each in longest.items()) for s in self.sources]
        if self.costs.stale:
            return chunks
        for source, drafts in zip(self.sources, self._drafts, strict=True):
            if source.probes(self.costs.round_seconds[source]):
                source.probe_seconds -= self._extend(source, drafts)
        while True:
            rated = (self._best_lengths(drafts, room) for drafts in self._choices())
            _, lengths = max(rated, key=lambda each: each[0])
            if not (short := [d for d, length in lengths.items() if length > len(d.guesses)]):
                break
            for source in dict.fromkeys(draft.source for draft in short):
                self._extend(source, [draft for draft in short if draft.source is source])
        return [
            Chunk(chunk.job, chunk.start, chunk.stop, draft.tokens[:length])
            for chunk, (draft, length) in zip(chunks, lengths.items(), strict=True)
        ]

    def learn(self, chunks: Sequence[Chunk], kept: Sequence[Kept], seconds: float) -> None:
        """From a step whose tokens have been sampled."""
        started = time.perf_counter()
        for source in self.sources:
            try:
                source.drafter.follow(kept, seconds)
            except Exception:  # the step's tokens are right all the same
                log.exception("A drafter could not follow a step")
        self.seconds += time.perf_counter() - started
        self._doubted.clear()
        if not self._drafts:
            return
        self.costs.measure_step(len(chunks), sum(chunk.logits for chunk in chunks), seconds)
        for source, drafts in zip(self.sources, self._drafts, strict=True):
            source.probe_seconds += PROBE_SHARE * seconds
            for chunk, draft in zip(chunks, drafts, strict=True):
                if draft.guesses:
                    draft.odds.score(draft.guesses, draft.job.tokens[chunk.stop :])

    def doubt(self, job: Job) -> None:
        """The job's next token is computed with no draft beside it."""
        self._doubted.add(job)

    def forget(self, job: Job) -> None:
        for source in self.sources:
            source.odds.pop(job, None)
            source.drafter.forget(job)

    def _extend(self, source: Source, drafts: Sequence[Draft]) -> float:
        """Each gets one more guess, or is closed. Returns the seconds that took."""
        asked = {draft.job: draft.tokens for draft in drafts if len(draft.guesses) < draft.longest}
        started = time.perf_counter()
        guesses = source.drafter.extend(asked) if asked else {}
        self.seconds += (seconds := time.perf_counter() - started)
        self._rounds[source] += 1
        if guesses:
            self.costs.measure_round(source, seconds)
        for draft in drafts:
            job, guess = draft.job, guesses.get(draft.job)
            if guess and self._scheduler.make_room(job, len(draft.guesses) + 1):
                draft.add(guess)
            else:
                draft.longest = len(draft.guesses)
        return seconds

    def _choices(self) -> list[tuple[Draft, ...]]:
        """A draft for each stream: all from one source, which share its calls, or each its best."""
        if len(self._drafts) == 1 or len(self._drafts[0]) == 1:
            return self._drafts
        by_stream = zip(*self._drafts, strict=True)
        return [
            *self._drafts,
            tuple(max(own, key=lambda d: sum(d.prospects())) for own in by_stream),
        ]

    def _best_lengths(self, drafts: Sequence[Draft], room: int) -> tuple[float, dict[Draft, int]]:
        """With their tokens per step's time. It takes the likeliest tokens first.

        A guess still to be made also costs its round.
        """
        ranked = sorted(
            (-chance, depth, place)
            for place, draft in enumerate(drafts)
            for depth, chance in enumerate(draft.prospects(), 1)
        )
        streams, costs, more_rounds = len(drafts), self.costs, dict.fromkeys(self.sources, 0)
        drafting = sum(rounds * costs.round(source) for source, rounds in self._rounds.items())
        best, expected, most = 0, float(streams), streams / (costs.steps[streams] + drafting)
        for count, (loss, depth, place) in enumerate(ranked[:room], 1):
            expected, source = expected - loss, drafts[place].source
            if depth - len(drafts[place].guesses) > more_rounds[source]:
                more_rounds[source] += 1
                drafting += costs.round(source)
            if (rate := expected / (costs.steps[streams + count] + drafting)) > most:
                best, most = count, rate
        lengths = Counter(place for _, _, place in ranked[:best])
        return most, {draft: lengths[place] for place, draft in enumerate(drafts)}
