"""What a shortlist proves about its row, once a request's penalties and masks are applied."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from moeray.workers.engine.messages import Sampling
from moeray.workers.models.shortlist import Floats, Shortlist

ROUNDING = 1e-4  # well above the relative error of any float32 sum here, on host or device
LEAST_WEIGHT = 1e-10  # whether a lighter token counts can depend on all the rest of its row


class Excerpt:
    """The listed tokens' `ids` and `logits`, and a `ceiling` for the logits of all others."""

    def __init__(self, row: Shortlist) -> None:
        self.ids, self.logits, self.ceiling = row.ids, row.logits, row.floor
        self._row = row
        self._raised = self._lowered = 0  # at most this many of the others

    def adjust(self, change: Callable[[Floats], None], touched: NDArray[np.intp]) -> None:
        """`change` maps each `touched` logit of a row in place, and never a greater one to less."""
        bounds = np.empty(self._row.size, np.float32)
        bounds[touched], bounds[self.ids] = self.ceiling, self.logits
        change(bounds)
        self.logits, bounds[self.ids] = bounds[self.ids], self.ceiling
        self.ceiling = float(bounds[touched].max(initial=self.ceiling))
        self._raised += len(touched)
        self._lowered += len(touched)

    def restrict(self, allowed: NDArray[np.intp], repeats: int) -> None:
        """`allowed` is in order, and has at most that many `repeats`."""
        times = allowed.searchsorted(self.ids, "right") - allowed.searchsorted(self.ids)
        self.ids, self.logits = self.ids.repeat(times), self.logits.repeat(times)
        self._raised += repeats
        self._lowered += self._row.size - len(allowed) + repeats

    def has_likeliest(self, count: int) -> bool:
        """With all that tie with the last of them."""
        return int(np.count_nonzero(self.logits > self.ceiling)) >= count

    def passing(self, weights: Floats, sampling: Sampling) -> NDArray[np.intp] | None:
        """Which of these pass top_p and min_p. None if others may, or if rounding would decide.

        It must have the likeliest token, and `weights` be relative to that one's.
        """
        peak = float(self.logits.max())
        at_floor, at_ceiling = (
            math.exp((logit - peak) / sampling.temperature)
            for logit in (self._row.floor, self.ceiling)
        )
        lightest = {sampling.min_p}
        if sampling.top_p < 1:
            rest = self._row.tempered_rest
            error = ROUNDING * (rest + len(self._row.ids))
            least = at_floor * max(0, rest - error - self._lowered)
            most = at_floor * (rest + error) + at_ceiling * self._raised
            ranked = np.sort(weights)[::-1]
            sums = ranked.cumsum(dtype=np.float64)
            totals = (sums[-1] + least) * (1 - ROUNDING), (sums[-1] + most) * (1 + ROUNDING)
            places = sums.searchsorted([sampling.top_p * total for total in totals], "right")
            edges = (float(ranked[place]) if place < len(ranked) else 0 for place in places)
            lightest = {max(edge, sampling.min_p) for edge in edges}
        if len(lightest) > 1 or min(lightest) <= max(at_ceiling * (1 + ROUNDING), LEAST_WEIGHT):
            return None
        return np.flatnonzero(weights >= lightest.pop())
