"""How many tokens to draft for each stream: as many as give the most tokens per second."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moeray.workers.engine.batch import Batch, Chunk
from moeray.workers.engine.drafts.acceptance import AcceptanceRates
from moeray.workers.engine.drafts.costs import MOST_TOKENS, Costs
from moeray.workers.engine.drafts.drafter import Drafter, Guess, Kept
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import Scheduler

HOPELESS = 0.05  # a token with a lower chance is not even considered
PROBE_SHARE = 0.01  # of the time may go to guesses that only measure the odds
PROBE_ROUNDS = 8  # in a row, since a drafter's first after a pause is dearer than the rest

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Draft:
    job: Job
    odds: AcceptanceRates
    longest: int
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each guess, and all before, are right

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    def add(self, guess: Guess) -> None:
        self.chances.append(self.odds.of(guess.grade) * (self.chances[-1] if self.chances else 1))
        self.guesses.append(guess)

    def prospects(self) -> Iterator[float]:
        """The chances of its guesses, then of those that the drafter may yet make."""
        yield from self.chances
        chance, each = 1.0, self.odds.of(None)
        if self.guesses:
            chance, each = self.chances[-1], max(each, self.odds.of(self.guesses[-1].grade))
        for _ in range(len(self.guesses), self.longest):
            if (chance := chance * each) < HOPELESS:
                return
            yield chance


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler) -> None:
        self.drafter, self.costs = drafter, Costs()
        self.seconds = 0.0  # spent in the drafter
        self._scheduler = scheduler
        self._most_tokens = min(MOST_TOKENS, scheduler.max_spans)
        self._engine_odds = AcceptanceRates()
        self._odds: dict[Job, AcceptanceRates] = {}
        self._drafts: list[Draft] = []  # of the step in progress
        self._doubted: set[Job] = set()
        self._probe_seconds, self._probing = 0.0, True

    def propose(self, batch: Batch) -> list[Chunk]:
        """Its chunks, with drafts if they are all streams' and those are likely to pay."""
        chunks = batch.chunks
        self._drafts, room = [], self._most_tokens - len(chunks)
        if room <= 0 or batch.pauses or any(chunk.job.remaining > 1 for chunk in chunks):
            return chunks
        self._drafts = drafts = [self._begin(chunk.job, room) for chunk in chunks]
        if self.costs.stale:
            return chunks
        rounds = 0
        if self._probes():
            self._probe_seconds -= self._extend(drafts)
            rounds = 1
        while True:
            lengths = self._best_lengths(drafts, room, rounds)
            if not (short := [draft for draft in drafts if lengths[draft] > len(draft.guesses)]):
                break
            self._extend(short)
            rounds += 1
        return [
            Chunk(chunk.job, chunk.start, chunk.stop, draft.tokens[: lengths[draft]])
            for chunk, draft in zip(chunks, drafts, strict=True)
        ]

    def learn(self, chunks: Sequence[Chunk], kept: Sequence[Kept], seconds: float) -> None:
        """From a step whose tokens have been sampled."""
        started = time.perf_counter()
        try:
            self.drafter.follow(kept, seconds)
        except Exception:  # the step's tokens are right all the same
            log.exception("The drafter could not follow a step")
        self.seconds += time.perf_counter() - started
        self._doubted.clear()
        if not self._drafts:
            return
        self.costs.measure_step(len(chunks), sum(chunk.logits for chunk in chunks), seconds)
        self._probe_seconds += PROBE_SHARE * seconds
        for chunk, draft in zip(chunks, self._drafts, strict=True):
            if draft.guesses:
                draft.odds.score(draft.guesses, draft.job.tokens[chunk.stop :])

    def doubt(self, job: Job) -> None:
        """The job's next token is computed with no draft beside it."""
        self._doubted.add(job)

    def forget(self, job: Job) -> None:
        self._odds.pop(job, None)
        self.drafter.forget(job)

    def _begin(self, job: Job, room: int) -> Draft:
        if job not in self._odds:
            self._odds[job] = AcceptanceRates(self._engine_odds)
        return Draft(job, self._odds[job], 0 if job in self._doubted else min(room, job.draftable))

    def _probes(self) -> bool:
        """Whether to ask for first guesses, even if they will not be verified."""
        enough = PROBE_ROUNDS * self.costs.round_seconds
        self._probing = self._probe_seconds >= (0 if self._probing else enough)
        self._probe_seconds = min(self._probe_seconds, 2 * enough)
        return self._probing

    def _extend(self, drafts: Sequence[Draft]) -> float:
        """Each gets one more guess, or is closed. Returns the seconds that took."""
        asked = {draft.job: draft.tokens for draft in drafts if len(draft.guesses) < draft.longest}
        started = time.perf_counter()
        guesses = self.drafter.extend(asked) if asked else {}
        self.seconds += (seconds := time.perf_counter() - started)
        if guesses:
            self.costs.measure_round(seconds)
        for draft in drafts:
            job, guess = draft.job, guesses.get(draft.job)
            if guess and self._scheduler.make_room(job, len(draft.guesses) + 1):
                draft.add(guess)
            else:
                draft.longest = len(draft.guesses)
        return seconds

    def _best_lengths(self, drafts: Sequence[Draft], room: int, rounds: int) -> Counter[Draft]:
        """Takes the likeliest tokens first. A guess still to be made also costs its round."""
        ranked = sorted(
            (-chance, depth, place)
            for place, draft in enumerate(drafts)
            for depth, chance in enumerate(draft.prospects(), 1)
        )
        streams, steps, round_cost = len(drafts), self.costs.steps, self.costs.round
        expected, more_rounds = float(streams), 0
        best, most = 0, expected / (steps[streams] + rounds * round_cost)
        for count, (loss, depth, place) in enumerate(ranked[:room], 1):
            expected -= loss
            more_rounds = max(more_rounds, depth - len(drafts[place].guesses))
            rate = expected / (steps[streams + count] + (rounds + more_rounds) * round_cost)
            if rate > most:
                best, most = count, rate
        return Counter(drafts[place] for _, _, place in ranked[:best])
