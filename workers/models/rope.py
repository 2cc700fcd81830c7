"""Rotary position angles, with YaRN's or Llama 3's scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from moeray.workers.spec import Rope


def frequencies(rope: Rope) -> NDArray[np.float32]:
    pairs = np.arange(rope.dims // 2)
    plain = rope.theta ** (-2 * pairs / rope.dims) / np.array(rope.stretches or 1)
    if (yarn := rope.yarn) is None:
        return plain.astype(np.float32)

    def pair_turning(times: float) -> float:
        """The pair that turns this many times over the original context."""
        return rope.dims / 2 * math.log(yarn.original_context / (2 * math.pi * times), rope.theta)

    first = max(math.floor(pair_turning(yarn.beta_fast)), 0)
    last = min(math.ceil(pair_turning(yarn.beta_slow)), rope.dims - 1)
    stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
    return (plain * (1 - stretched + stretched / yarn.factor)).astype(np.float32)


class Turns:
    def __init__(self, rope: Rope) -> None:
        self._frequencies = frequencies(rope)
        self._amplitude = np.float32(rope.yarn.amplitude if rope.yarn else 1)

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """[tokens, dims]: each pair's cosine, then each pair's sine."""
        # Models are trained with float32 angles, whose rounding is visible at long range.
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._amplitude
