"""Rotary position angles, with YaRN's or Llama 3's scaling."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.workers.spec import Facts, Rope, unless_default

Locate: TypeAlias = Callable[[NDArray[np.int32]], NDArray[np.int32]]


def rope_facts(rope: Rope) -> Facts:
    facts: Facts = {"dims": rope.dims, "theta": rope.theta, "adjacent_pairs": rope.adjacent_pairs}
    if yarn := rope.yarn:
        facts["yarn"] = {"factor": yarn.factor, "original_context": yarn.original_context}
        facts["yarn"] |= unless_default(
            beta_fast=(yarn.beta_fast, 32.0),
            beta_slow=(yarn.beta_slow, 1.0),
            amplitude=(yarn.amplitude, 1.0),
            truncate=(yarn.truncate, True),
        )
    return facts | unless_default(
        stretches=(rope.stretches, ()), lag=(rope.lag, 0), backwards=(rope.backwards, False)
    )


def frequencies(rope: Rope) -> NDArray[np.float32]:
    pairs = np.arange(rope.dims // 2)
    plain = rope.theta ** (-2 * pairs / rope.dims) / np.array(rope.stretches or 1)
    if (yarn := rope.yarn) is None:
        return plain.astype(np.float32)

    def pair_turning(times: float) -> float:
        """The pair that turns this many times over the original context."""
        return rope.dims / 2 * math.log(yarn.original_context / (2 * math.pi * times), rope.theta)

    first, last = pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
    return (plain * (1 - stretched + stretched / yarn.factor)).astype(np.float32)


class RotaryEmbedding:
    def __init__(self, rope: Rope) -> None:
        self._frequencies = -frequencies(rope) if rope.backwards else frequencies(rope)
        self._lag, self._axes = rope.lag, _axes(rope)
        self._amplitude = np.float32(rope.yarn.amplitude if rope.yarn else 1)

    def cos_sin(
        self, places: NDArray[np.int32], locate: Locate | None = None
    ) -> NDArray[np.float32]:
        """[tokens, dims]: each pair's cosine, then each pair's sine.

        For M-RoPE, `locate` gives the positions of places, [3, tokens].
        """
        places = places - self._lag
        positions = locate(places).T[:, self._axes] if locate else places[:, None]
        # Models are trained with float32 angles, whose rounding is visible at long range.
        angles = positions.astype(np.float32, order="C") * self._frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._amplitude


def _axes(rope: Rope) -> NDArray[np.intp]:
    """The pairs take time, row and column in turn. Time gets those beyond the others' sections."""
    turns, axes = np.divmod(np.arange(rope.dims // 2), 3)
    return np.where(turns < np.array(rope.sections or (0, 0, 0))[axes], axes, 0)


def rotate_back(rope: Rope, heads: NDArray[np.float32], tokens: int) -> None:
    """Turn keys, [heads, dims], in place to `tokens` positions earlier."""
    dims = rope.dims
    if rope.adjacent_pairs:
        first, second = heads[:, 0:dims:2], heads[:, 1:dims:2]
    else:
        first, second = heads[:, : dims // 2], heads[:, dims // 2 : dims]
    # Without YaRN's amplitude, which the keys have already.
    angles = -tokens * frequencies(rope).astype(np.float64)
    cosines, sines = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first[:], second[:] = first * cosines - second * sines, first * sines + second * cosines
