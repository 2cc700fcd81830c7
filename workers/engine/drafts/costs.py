"""What verifying and drafting cost on this machine, learned from the steps that run."""

import math
from collections import defaultdict, deque
from statistics import median

import numpy as np

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.engine.drafts.source import Source

MOST_TOKENS = GRAPH_TOKENS  # in a step with drafts; larger ones leave the GPU's fast path
OCTAVES = math.ceil(math.log2(MOST_TOKENS))
# For each number of tokens, how much of each doubling it takes to get there.
DOUBLINGS = np.clip(np.log2([1, *range(1, MOST_TOKENS + 1)])[:, None] - np.arange(OCTAVES), 0, 1)
# Until they are measured, the exponents are taken to be like their neighbours, and about this.
USUAL_EXPONENT, USUAL_WEIGHT = 0.6, 0.1
CHANGES = np.diff(np.eye(OCTAVES), axis=0)
PRIOR = CHANGES.T @ CHANGES + USUAL_WEIGHT * np.eye(OCTAVES)
REFIT_STEPS = 8
FADING = 0.98  # of the evidence at each fit, so that a size that once looked dear is tried again
STALE_STEPS = 16  # with drafts, in a row
MOST_SURPRISE = 1.0  # doublings of time; the rest is taken for a hiccup


class Costs:
    """A step's time is a power of its tokens, with an exponent for each doubling of them.

    They are fitted to the ratios between consecutive steps of the same streams. Those have about
    the same depth and meet the same load on the machine, so neither needs modelling.
    """

    def __init__(self) -> None:
        self._normal, self._target = np.zeros((OCTAVES, OCTAVES)), np.zeros(OCTAVES)
        self._last = (0, 0, 0.0)
        self._pairs: list[tuple[int, int, float]] = []  # tokens before, after, and the times' ratio
        self._recorded: set[int] = set()
        self._steps_seen = self._drafted_steps = 0
        self._rounds: dict[Source, deque[float]] = defaultdict(lambda: deque(maxlen=9))
        self._unit_seconds = math.inf
        self.round_seconds: dict[Source, float] = defaultdict(float)
        self.steps: list[float] = []  # by tokens, in steps of one token
        self._fit()

    def round(self, source: Source) -> float:
        """One call of its drafter, in steps of one token."""
        return self.round_seconds[source] / self._unit_seconds

    @property
    def stale(self) -> bool:
        """Whether it takes a step without drafts to tell what they cost."""
        return self._drafted_steps >= STALE_STEPS

    def measure_round(self, source: Source, seconds: float) -> None:
        self._rounds[source].append(seconds)
        self.round_seconds[source] = median(self._rounds[source])

    def measure_step(self, streams: int, tokens: int, seconds: float) -> None:
        if tokens not in self._recorded:
            self._recorded.add(tokens)
            if seconds > 2**MOST_SURPRISE * self._unit_seconds * self.steps[tokens]:
                return  # on a GPU, a size's first step also records its graph
        last_streams, last_tokens, last_seconds = self._last
        self._last, self._unit_seconds = (streams, tokens, seconds), seconds / self.steps[tokens]
        self._drafted_steps = self._drafted_steps + 1 if tokens > streams else 0
        if streams == last_streams and tokens != last_tokens:
            self._pairs.append((last_tokens, tokens, seconds / last_seconds))
        self._steps_seen += 1
        if self._steps_seen % REFIT_STEPS == 0:
            self._fit()

    def _fit(self) -> None:
        self._normal *= FADING
        self._target *= FADING
        for before, after, ratio in self._pairs:
            expected = math.log2(self.steps[after] / self.steps[before])
            surprise = max(-MOST_SURPRISE, min(math.log2(ratio) - expected, MOST_SURPRISE))
            between = DOUBLINGS[after] - DOUBLINGS[before]
            self._normal += np.outer(between, between)
            self._target += between * (expected + surprise)
        self._pairs.clear()
        exponents = np.linalg.solve(
            self._normal + PRIOR, self._target + USUAL_WEIGHT * USUAL_EXPONENT
        )
        self.steps = np.exp2(DOUBLINGS @ exponents.clip(min=0)).tolist()


class FreeCosts(Costs):
    """For checks: every draft with a chance is verified, whatever the clock says."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = [1.0] * len(self.steps)

    def measure_round(self, source: Source, seconds: float) -> None:
        pass

    def measure_step(self, streams: int, tokens: int, seconds: float) -> None:
        pass
