"""A drafter, with what the engine has learned of it, and the drafts that it is making."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from moeray.workers.engine.drafts.acceptance import AcceptanceRates
from moeray.workers.engine.drafts.drafter import Drafter, Guess
from moeray.workers.engine.job import Job

HOPELESS = 0.05  # a token with a lower chance is not even considered
PROBE_ROUNDS = 8  # in a row, since a drafter's first after a pause is dearer than the rest


class Source:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter, overall = drafter, AcceptanceRates()
        self.odds: dict[Job, AcceptanceRates] = defaultdict(lambda: AcceptanceRates(overall))
        self.probe_seconds = 0.0  # that may go to guesses which only measure the odds
        self._probing = True

    def probes(self, round_seconds: float) -> bool:
        """Whether to ask for first guesses, even if they will not be verified."""
        enough = PROBE_ROUNDS * round_seconds
        self._probing = self.probe_seconds >= (0 if self._probing else enough)
        self.probe_seconds = min(self.probe_seconds, 2 * enough)
        return self._probing


@dataclass(eq=False, slots=True)
class Draft:
    source: Source
    job: Job
    longest: int
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each guess, and all before, are right

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def odds(self) -> AcceptanceRates:
        return self.source.odds[self.job]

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
