"""What verifying and drafting cost on this machine, learned from the steps that run."""

import math
from collections import deque
from statistics import median

import numpy as np

from moeray.kernels.gpu.limits import GRAPH_TOKENS

MOST_TOKENS = GRAPH_TOKENS  # in a step with drafts; larger ones leave the GPU's fast path
OCTAVES = math.ceil(math.log2(MOST_TOKENS))
# For each number of tokens, how much of each doubling it takes to get there.
DOUBLINGS = np.clip(np.log2([1, *range(1, MOST_TOKENS + 1)])[:, None] - np.arange(OCTAVES), 0, 1)
USUAL_EXPONENT = 0.6
PRIOR_PAIRS = 2  # what that guess is worth
MEMORY_STEPS = 256  # old evidence fades, so a size that once looked dear is tried again
REFIT_STEPS = 16
MOST_SURPRISE = 0.5  # doublings of time; the rest is taken for a hiccup


class Costs:
    """A step's time is a power of its tokens, with an exponent for each doubling of them.

    They are fitted to the ratios between consecutive steps of the same streams. Those have about
    the same depth and meet the same load on the machine, so neither needs modelling.
    """

    def __init__(self) -> None:
        self._normal, self._target = np.zeros((OCTAVES, OCTAVES)), np.zeros(OCTAVES)
        self._last = (0, 0, 0.0)
        self._unfitted = 0
        self._rounds: deque[float] = deque(maxlen=9)
        self._unit_seconds = math.inf
        self.round_seconds = 0.0
        self.steps: list[float] = []  # by tokens, in steps of one token
        self._fit()

    @property
    def round(self) -> float:
        """One call of the drafter, in steps of one token."""
        return self.round_seconds / self._unit_seconds

    def measure_round(self, seconds: float) -> None:
        self._rounds.append(seconds)
        self.round_seconds = median(self._rounds)

    def measure_step(self, streams: int, tokens: int, seconds: float) -> None:
        (last_streams, last_tokens, last_seconds), self._last = (
            self._last,
            (streams, tokens, seconds),
        )
        self._unit_seconds = seconds / self.steps[tokens]
        self._unfitted += 1
        if streams == last_streams and tokens != last_tokens:
            expected = math.log2(self.steps[tokens] / self.steps[last_tokens])
            surprise = math.log2(seconds / last_seconds) - expected
            found = expected + max(-MOST_SURPRISE, min(surprise, MOST_SURPRISE))
            between = DOUBLINGS[tokens] - DOUBLINGS[last_tokens]
            self._normal += np.outer(between, between)
            self._target += between * found
            self._fit()
        elif self._unfitted == REFIT_STEPS:
            self._fit()

    def _fit(self) -> None:
        fading, self._unfitted = math.exp(-self._unfitted / MEMORY_STEPS), 0
        self._normal *= fading
        self._target *= fading
        exponents = np.linalg.solve(
            self._normal + PRIOR_PAIRS * np.eye(OCTAVES),
            self._target + PRIOR_PAIRS * USUAL_EXPONENT,
        )
        self.steps = np.exp2(DOUBLINGS @ exponents.clip(min=0)).tolist()
