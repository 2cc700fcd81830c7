"""How often guesses have been right."""

from collections import defaultdict
from collections.abc import Sequence

from moeray.workers.engine.drafts.drafter import Guess

FIRST_HOPE = 0.6
PRIOR_TRIALS = 4  # what a prior is worth
JOB_MEMORY = 32  # trials, for each grade
ENGINE_MEMORY = 512


class AcceptanceRates:
    """One job's record, which starts from the engine's. The grade None stands for any."""

    def __init__(self, engine: "AcceptanceRates | None" = None) -> None:
        self._engine = engine
        self._decay = 1 - 1 / (JOB_MEMORY if engine else ENGINE_MEMORY)
        self._hits: defaultdict[int | None, float] = defaultdict(float)
        self._trials: defaultdict[int | None, float] = defaultdict(float)

    def of(self, grade: int | None) -> float:
        """That a guess is right, if those before it are."""
        prior = self._engine.of(grade) if self._engine else FIRST_HOPE
        return (self._hits[grade] + PRIOR_TRIALS * prior) / (self._trials[grade] + PRIOR_TRIALS)

    def score(self, guesses: Sequence[Guess], sampled: Sequence[int]) -> None:
        """A guess that was not verified counts too, if its position was sampled."""
        for guess, token in zip(guesses, sampled, strict=False):
            for grade in (guess.grade, None):
                self._hits[grade] = self._decay * self._hits[grade] + (guess.token == token)
                self._trials[grade] = self._decay * self._trials[grade] + 1
            if guess.token != token:  # another source's draft may have gone on
                break
        if self._engine:
            self._engine.score(guesses, sampled)
