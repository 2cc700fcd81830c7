"""Drafts looked up in the prompt and in earlier output.

There is no index to build or keep: one vectorized scan of 100,000 tokens takes about 0.1 ms, and
none is needed while a passage is being copied.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moeray.workers.engine.drafts.drafter import Guess, Kept
from moeray.workers.engine.job import Job

LENGTH_GRADES = (2, 3, 4, 6, 9, 16, 32)  # the matched lengths at which a new grade begins
MOST_PLACES = 1024  # the latest occurrences of a pair of tokens that are looked at
FEW_PLACES = 16  # are quicker to follow without NumPy
COPYING = 6  # a match this long is taken for a passage being copied
CHANCE = 3  # a match this short is a worse guide than a passage with one token replaced


@dataclass(frozen=True, slots=True)
class Match:
    """The `length` tokens before each of `places` are the text's last."""

    places: Sequence[int] = ()
    length: int = 0

    def after(self, tokens: Sequence[int], token: int) -> "Match":
        last = len(tokens) - 1
        places = [place + 1 for place in self.places if place < last and tokens[place] == token]
        return Match(places, self.length + 1)


@dataclass(slots=True)
class Trail:
    seen: int = 0  # the tokens that `match` is for
    match: Match = field(default_factory=Match)
    ahead: Match = field(default_factory=Match)  # with the draft so far
    source: int | None = None  # where the last copied passage had got to


class NgramDrafter:
    """Guesses what followed the longest earlier match of the text's end."""

    def __init__(self) -> None:
        self._trails: dict[Job, Trail] = {}

    def follow(self, kept: Sequence[Kept], seconds: float) -> None:
        pass

    def extend(self, drafts: Mapping[Job, Sequence[int]]) -> dict[Job, Guess]:
        guesses = {}
        for job, draft in drafts.items():
            trail = self._trails.get(job) or self._trails.setdefault(job, Trail())
            if draft:
                trail.ahead = trail.ahead.after(job.tokens, draft[-1])
            else:
                _catch_up(trail, job)
            if trail.ahead.places:
                guesses[job] = _guess(job.tokens, trail.ahead, trail.source)
        return guesses

    def forget(self, job: Job) -> None:
        self._trails.pop(job, None)


def longest_match(tokens: NDArray[np.int32]) -> Match:
    places, length = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, 1
    while len(places) and length < LENGTH_GRADES[-1]:
        inside = places[1:] if places[0] == length else places
        longer = inside[tokens[inside - (length + 1)] == tokens[-length - 1]]
        if not len(longer):
            break
        places, length = longer[-MOST_PLACES:], length + 1
    return Match(places[-FEW_PLACES:].tolist(), length)


def _catch_up(trail: Trail, job: Job) -> None:
    tokens, match, replaced = job.tokens, trail.match, None
    for position in range(trail.seen, len(tokens)):
        replaced = None
        if not match.places:
            break
        if match.length >= COPYING:
            trail.source = replaced = _nearest(match.places, trail.source)
        match = match.after(tokens, tokens[position])
    # A short match may have more places than were kept.
    if not match.places or match.length < COPYING:
        match = longest_match(np.frombuffer(tokens, np.int32))
    if replaced is not None and replaced + 1 < len(tokens) and match.length <= CHANCE:
        match = Match([replaced + 1], COPYING)  # as after a new name, or another indentation
    trail.seen, trail.match, trail.ahead = len(tokens), match, match


def _nearest(places: Sequence[int], source: int | None) -> int:
    """After an edit, copying tends to go on a little later in the same source."""
    return places[-1 if source is None else min(bisect_left(places, source), len(places) - 1)]


def _guess(tokens: Sequence[int], match: Match, source: int | None) -> Guess:
    token = tokens[_nearest(match.places, source)]
    disputed = any(tokens[place] != token for place in match.places)
    return Guess(token, 2 * bisect_right(LENGTH_GRADES, match.length) + disputed)
