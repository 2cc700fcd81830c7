"""From logits to a token.

This runs between steps, while every core waits. So whole-vocabulary passes are few and float32,
and only the tokens that can matter are sorted.
"""

import hashlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from moeray.workers.engine.messages import Request, Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5
GROUPS = 512  # a vocabulary is searched by group first, then within one


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(b"%d:%d" % (seed, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def largest(values: Floats, count: int) -> Ids:
    """Where the `count` largest values are, with any that tie with the last, in no rank order."""
    if count >= len(values):
        return np.arange(len(values))
    if count <= GROUPS <= len(values):
        # At least `count` values reach the count-th largest of the groups' maxima.
        bounds = values[: len(values) // GROUPS * GROUPS].reshape(-1, GROUPS).max(axis=0)
    else:
        bounds = values
    ids = np.flatnonzero(values >= np.partition(bounds, -count)[-count])
    near = values[ids]
    return ids[near >= np.partition(near, -count)[-count]]


def relative_weights(logits: Floats, temperature: float) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    weights = logits - logits.max()
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    return np.exp(weights, out=weights)


def nucleus(weights: Floats, share: float) -> Ids:
    """The fewest likeliest tokens that hold `share` of the weight, with any that tie."""
    wanted = share * float(weights.sum())
    for floor in (1e-2, 1e-4, 1e-6, 0):
        ids = np.flatnonzero(weights > floor)
        near = weights[ids]
        if near.sum() >= wanted:
            break
    ranked = np.sort(near)[::-1]
    return ids[near >= ranked[crossing(ranked, share=wanted / float(near.sum()))]]


def crossing(weights: Floats, share: float) -> int:
    """Where the running sum first exceeds `share` of the total. Never at a weight of zero."""
    width = -(-len(weights) // GROUPS)
    sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).cumsum(dtype=np.float64)
    target = min(share, 1 - 1e-12) * sums[-1]
    group = int(sums.searchsorted(target, "right"))
    within = weights[group * width : (group + 1) * width].cumsum(dtype=np.float64)
    # The two sums round differently, so the target may lie just past this group's end.
    target = min(target - (sums[group - 1] if group else 0), within[-1] * (1 - 1e-12))
    return group * width + int(within.searchsorted(target, "right"))


def candidates(logits: Floats, sampling: Sampling) -> tuple[Ids | None, Floats]:
    """The tokens that pass the filters, in id order (None for all), and their weights."""
    ids = largest(logits, sampling.top_k) if sampling.top_k > 0 else None
    weights = relative_weights(logits if ids is None else logits[ids], sampling.temperature)
    if sampling.top_p < 1:
        kept = nucleus(weights, sampling.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    return ids, weights


def logprobs(logits: Floats, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The token's log probability, and the likeliest `count` tokens with theirs."""
    total = float(logits.max()) + float(np.log(relative_weights(logits, 1).sum()))
    ids = largest(logits, count) if count else np.arange(0)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    return float(logits[token]) - total, [(int(i), float(logits[i]) - total) for i in ids]


class Penalties:
    """Keeps one entry for each distinct token seen, however long the context."""

    def __init__(self, request: Request) -> None:
        self._sampling = request.sampling
        counts = Counter(request.generated)
        seen = {*counts, *(request.prompt if request.sampling.repetition_penalty != 1 else ())}
        self._places = {token: place for place, token in enumerate(seen)}
        self._ids = np.array(list(self._places), np.intp)
        self._counts = np.array([counts[token] for token in self._places], np.float32)

    def count(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts[place] += 1

    def apply(self, logits: Floats) -> Floats:
        sampling = self._sampling
        seen = logits[self._ids]
        repetition = min(max(sampling.repetition_penalty, 1e-12), 1e12)  # keeps logits finite
        seen = np.where(seen > 0, seen / repetition, seen * repetition)
        seen -= sampling.frequency_penalty * self._counts
        seen -= sampling.presence_penalty * np.sign(self._counts)
        penalized = logits.copy()
        penalized[self._ids] = seen
        return penalized


class Sampler:
    """One request's choices."""

    def __init__(self, request: Request) -> None:
        self._sampling = s = request.sampling
        penalized = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        self._penalties = Penalties(request) if penalized else None

    def choose(self, logits: Floats, position: int) -> int:
        """The token for `position`. The logits must be finite, and are left as they are."""
        if self._penalties:
            logits = self._penalties.apply(logits)
        if self._sampling.temperature < GREEDY_BELOW:
            token = int(logits.argmax())
        else:
            ids, weights = candidates(logits, self._sampling)
            token = crossing(weights, uniform(self._sampling.seed, position))
            token = token if ids is None else int(ids[token])
        if self._penalties:
            self._penalties.count(token)
        return token
