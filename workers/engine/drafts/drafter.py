"""What the engine asks of a source of drafts."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from moeray.workers.engine.job import Job
from moeray.workers.engine.sampling import relative_weights
from moeray.workers.models.images import SpanEmbeddings
from moeray.workers.models.shortlist import Row, Shortlist, whole

CONFIDENCE_GRADES = 8


class Guess(NamedTuple):
    token: int
    grade: int  # guesses of one grade are about as often right; the engine learns how often


@dataclass(frozen=True, slots=True)
class Kept:
    """The positions of a job that a step got right."""

    job: Job
    start: int
    stop: int
    row: int  # of `start`, among all the step's tokens
    slot: int = 0  # as `Span` has these three
    snapshots: Sequence[tuple[int, int]] = ()
    embeddings: SpanEmbeddings = ()


class Drafter(Protocol):
    """Called on the engine's thread, between the model's steps. It never changes a job."""

    def follow(self, kept: Sequence[Kept], seconds: float) -> None:
        """Take note of a step that lasted `seconds`, whoever drafted for it, prompts included.

        The model's buffers are as the step left them, and the pages that it filled are not yet
        shared. They are committed even if this raises.
        """

    def extend(self, drafts: Mapping[Job, Sequence[int]]) -> Mapping[Job, Guess]:
        """The token after each job's tokens and its draft. A job may be left out.

        Before a step, a job comes first with an empty draft and then with this drafter's guesses so
        far, or not at all. `job.pages` cover the tokens and the draft, and may be written from
        `job.computed` on. ExpertsUnavailable makes the step void.
        """

    def forget(self, job: Job) -> None:
        """The job has ended, lost its pages or been shifted. It may be unknown, and may return."""


def likeliest(row: Row, vocab_size: int = sys.maxsize) -> Guess | None:
    """Of the first `vocab_size`, graded by its probability. None if the logits are not finite."""
    if isinstance(row, Shortlist):
        best = int(row.logits.argmax())
        token, peak = int(row.ids[best]), float(row.logits[best])
        if token < vocab_size and math.isfinite(peak) and math.isfinite(row.rest):
            return _graded(token, math.exp(peak - row.log_total()))
    logits = whole(row)[:vocab_size]
    token = int(logits.argmax())
    if not math.isfinite(logits[token]):
        return None
    return _graded(token, 1 / float(relative_weights(logits, 1).sum()))


def _graded(token: int, probability: float) -> Guess:
    return Guess(token, min(int(probability * CONFIDENCE_GRADES), CONFIDENCE_GRADES - 1))
