"""What a step computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeray.workers.engine.job import Job
from moeray.workers.models.step import Progress


@dataclass(frozen=True, slots=True)
class Chunk:
    job: Job
    start: int
    stop: int
    draft: Sequence[int] = ()  # guesses that are computed after a stream's token

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def end(self) -> int:
        return self.stop + len(self.draft)

    @property
    def ends_prompt(self) -> bool:
        return self.stop == len(self.job.tokens)

    @property
    def logits(self) -> int:
        """How many of its last tokens need them. One always does, to vouch for its pages."""
        unscored = self.job.unscored
        return max(1, self.stop - unscored.start) if unscored else 1 + len(self.draft)


@dataclass(eq=False, slots=True)
class Batch:
    """A step's chunks. One of prompts alone `pauses` between layers, to let others run."""

    chunks: list[Chunk]
    pauses: bool = False
    progress: Progress | None = None  # once it has begun
    seconds: float = 0.0  # that it has run
