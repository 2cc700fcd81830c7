"""Which experts deserve the GPU's spare memory. No tensors, no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

HALF_LIFE_TOKENS = 2048
# A newcomer must lead by this many standard deviations of the counts, or chance alone would keep
# the bus busy.
MARGIN = 2.0


@dataclass(frozen=True)
class Swap:
    layer: int
    place: int
    expert: int
    gain: float


class Popularity:
    def __init__(self, layers: int, experts: int) -> None:
        self._scores = np.zeros((layers, experts))

    def observe(self, counts: NDArray[np.int32], tokens: int) -> None:
        self._scores *= 0.5 ** (tokens / HALF_LIFE_TOKENS)
        self._scores += counts

    def swaps(self, held: Mapping[int, NDArray[np.int32]], most: int) -> list[Swap]:
        """The best changes to `held`, which gives the expert in each place of each layer."""
        found = []
        for layer, experts in held.items():
            scores = self._scores[layer]
            outside = np.setdiff1d(np.arange(len(scores)), experts)
            rising = outside[np.argsort(-scores[outside], kind="stable")[:most]]
            for place, expert in zip(np.argsort(scores[experts]), rising, strict=False):
                old, new = scores[experts[place]], scores[expert]
                if new - old <= MARGIN * np.sqrt(new + old):
                    break
                found.append(Swap(layer, int(place), int(expert), new - old))
        return sorted(found, key=lambda swap: -swap.gain)[:most]
