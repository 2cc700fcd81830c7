"""From logits to a token.

This runs between steps, while every core waits. So whole-vocabulary passes are few and cheap,
and only the tokens that can matter are exponentiated or sorted.
"""

import hashlib
import itertools
import math
from collections import Counter, deque
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from moeray.workers.engine.excerpt import Excerpt
from moeray.workers.engine.guide import Guide
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.models.shortlist import Row, Shortlist, whole

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5
MAX_BIAS = 1e30  # as good as infinite, and leaves a token to draw when all are banned
GROUPS = 1024  # a vocabulary is searched by group first; group g holds ids g, g + GROUPS...
NEGLIGIBLE = 1e-11  # a whole vocabulary of such weights is lost in a float32 sum's rounding


def uniforms(key: bytes, count: int) -> NDArray[np.float64]:
    """In [0, 1). From a hash, so that a seed means the same with any version of NumPy."""
    return np.frombuffer(hashlib.shake_128(key).digest(4 * count), "<u4") * 2.0**-32


def group_maxima(values: Floats) -> Floats:
    even = len(values) // GROUPS * GROUPS
    maxima = values[:even].reshape(-1, GROUPS).max(axis=0, initial=-np.inf)
    first = maxima[: len(values) - even]
    np.maximum(first, values[even:], out=first)
    return maxima


def largest(values: Floats, count: int) -> Ids:
    """Where the `count` largest values are, with any that tie with the last, in no rank order."""
    if count >= len(values):
        return np.arange(len(values))
    # At least `count` values reach the count-th largest of the groups' maxima.
    bounds = group_maxima(values) if count <= GROUPS else values
    ids = np.flatnonzero(values >= np.partition(bounds, -count)[-count])
    near = values[ids]
    return ids[near >= np.partition(near, -count)[-count]]


def relative_weights(logits: Floats, temperature: float) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    weights = logits - logits.max()
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    return np.exp(weights, out=weights)


def few_above(logits: Floats, temperature: float, floor: float) -> Ids | None:
    """The tokens whose relative weight reaches `floor`, unless too many do to save any work."""
    above = logits >= logits.max() + temperature * math.log(floor)
    return np.flatnonzero(above) if np.count_nonzero(above) < len(logits) // 8 else None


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
    width = math.isqrt(len(weights))
    sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).cumsum(dtype=np.float64)
    target = min(share, 1 - 1e-12) * sums[-1]
    run = int(sums.searchsorted(target, "right"))
    within = weights[run * width : (run + 1) * width].cumsum(dtype=np.float64)
    # The two sums round differently, so the target may lie just past this run's end.
    target = min(target - (sums[run - 1] if run else 0), within[-1] * (1 - 1e-12))
    return run * width + int(within.searchsorted(target, "right"))


def candidates(logits: Floats, sampling: Sampling) -> tuple[Ids | None, Floats]:
    """The tokens that pass the filters, in id order (None for all), and their weights."""
    if sampling.top_k > 0:
        ids: Ids | None = largest(logits, sampling.top_k)
    else:  # top_p needs the sum over all tokens, and min_p is applied exactly below
        floor = NEGLIGIBLE if sampling.top_p < 1 else max(0.99 * sampling.min_p, NEGLIGIBLE)
        ids = few_above(logits, sampling.temperature, floor)
    weights = relative_weights(logits if ids is None else logits[ids], sampling.temperature)
    if sampling.top_p < 1:
        kept = nucleus(weights, sampling.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    return ids, weights


def draw_unfiltered(logits: Floats, temperature: float, key: bytes) -> int:
    """An exact draw from the softmax, by rejection, which exponentiates few of the logits.

    A trial picks a group by the weight of its largest member, then any one member, and accepts
    that by its weight relative to the largest. At least one trial in `members` succeeds.
    """
    maxima = group_maxima(logits)
    sums = relative_weights(maxima, temperature).cumsum(dtype=np.float64)
    members = -(-len(logits) // GROUPS)
    for attempt in itertools.count():
        group, member, luck = uniforms(b"%b:%d" % (key, attempt), 6 * members).reshape(3, -1)
        groups = sums.searchsorted(group * sums[-1], "right")
        ids = groups + (member * members).astype(np.intp) * GROUPS
        odds = np.exp((logits.take(ids, mode="clip") - maxima[groups]) / temperature)
        if len(accepted := ids[(luck < odds) & (ids < len(logits))]):
            break
    return int(accepted[0])


def logprobs(row: Row, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The token's log probability, and the likeliest `count` tokens with theirs."""
    if isinstance(row, Shortlist) and token in row.ids and Excerpt(row).has_likeliest(count):
        total, own = row.log_total(), float(row.logits[row.ids.searchsorted(token)])
        places = np.argsort(-row.logits, kind="stable")[:count]
        return own - total, [(int(row.ids[p]), float(row.logits[p]) - total) for p in places]
    logits = whole(row)
    total = float(logits.max()) + float(np.log(relative_weights(logits, 1).sum()))
    ids = largest(logits, count) if count else np.arange(0)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    return float(logits[token]) - total, [(int(i), float(logits[i]) - total) for i in ids]


class Penalties:
    """Keeps one entry for each distinct token seen, however long the context."""

    def __init__(self, request: Request) -> None:
        self._sampling = sampling = request.sampling
        window = sampling.penalty_window or None
        prompt = request.prompt if sampling.repetition_penalty != 1 else ()
        recent = deque(itertools.chain(prompt, request.generated), window)
        self._generated = min(len(request.generated), len(recent))  # the end of `recent`
        seen, generated = Counter(recent), Counter(request.generated[-self._generated :])
        self._recent = recent if window else None
        self._places = {token: place for place, token in enumerate(seen)}
        self._ids = np.array(list(seen), np.intp)
        self._seen = np.array(list(seen.values()), np.intp)
        self._counts = np.array([generated[token] for token in seen], np.float32)

    @property
    def ids(self) -> Ids:
        return self._ids

    def count(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._seen = np.append(self._seen, 0)
            self._counts = np.append(self._counts, np.float32(0))
        self._seen[place] += 1
        self._counts[place] += 1
        if (recent := self._recent) is not None:
            if len(recent) == recent.maxlen:
                self._seen[oldest := self._places[recent[0]]] -= 1
                self._counts[oldest] -= self._generated >= len(recent)
            recent.append(token)
            self._generated += 1

    def apply(self, logits: Floats) -> None:
        sampling = self._sampling
        seen = logits[self._ids]
        repetition = min(max(sampling.repetition_penalty, 1e-12), 1e12)  # keeps logits finite
        lowered = np.where(seen > 0, seen / repetition, seen * repetition)
        seen = np.where(self._seen > 0, lowered, seen)
        seen -= sampling.frequency_penalty * self._counts
        seen -= sampling.presence_penalty * np.sign(self._counts)
        logits[self._ids] = seen


class Sampler:
    """One request's choices."""

    def __init__(self, request: Request, guide: Guide | None = None) -> None:
        self._sampling = s = request.sampling
        self._guide = guide
        penalized = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        self._penalties = Penalties(request) if penalized else None
        self._biased = np.array([token for token, _ in s.logit_bias], np.intp)
        self._biases = np.clip([bias for _, bias in s.logit_bias], -MAX_BIAS, MAX_BIAS)
        self._stop_tokens = np.array(request.stop_tokens, np.intp)
        self._stops_from = len(request.prompt) + s.min_tokens
        filtered = s.top_k > 0 or s.top_p < 1 or s.min_p > 0
        self._unfiltered = s.temperature >= GREEDY_BELOW and not filtered

    @property
    def failure(self) -> str | None:
        """Why the grammar broke down. The reply is then incomplete, and should end as an error."""
        return self._guide.failure if self._guide else None

    @property
    def temperature(self) -> float:
        """What its shortlists must be made for."""
        return max(self._sampling.temperature, GREEDY_BELOW)

    def prepare(self) -> None:
        """Do what the next choice can without its logits."""
        if self._guide:
            with suppress(Exception):  # `choose` meets it again, and fails this request alone
                self._guide.allowed()

    def choose(self, row: Row, position: int) -> int:
        """The token for `position`. The logits must be finite, and are left as they are.

        A shortlist gives the token that its whole row would.
        """
        key, token = b"%d:%d" % (self._sampling.seed, position), None
        allowed = self._guide.allowed() if self._guide else None
        touched = self._touched(position)
        if isinstance(row, Shortlist) and not self._unfiltered:
            excerpt = Excerpt(row)
            if touched:
                excerpt.adjust(partial(self._adjust, position=position), np.concatenate(touched))
            if allowed is not None:
                excerpt.restrict(allowed, repeats=len(self._stop_tokens))
            token = self._draw_listed(excerpt, key)
        if token is None:
            logits = whole(row)
            if touched:
                self._adjust(logits := logits.copy(), position)
            place = self._draw(logits if allowed is None else logits[allowed], key)
            token = place if allowed is None else int(allowed[place])
        if self._guide:
            self._guide.advance(token)
        if self._penalties:
            self._penalties.count(token)
        return token

    def _touched(self, position: int) -> list[Ids]:
        """The tokens that `_adjust` reads and writes."""
        groups = [self._biased, self._penalties.ids] if self._penalties else [self._biased]
        if position < self._stops_from:
            groups.append(self._stop_tokens)
        return [ids for ids in groups if len(ids)]

    def _adjust(self, logits: Floats, position: int) -> None:
        if self._penalties:
            self._penalties.apply(logits)
        np.add.at(logits, self._biased, self._biases)
        if position < self._stops_from:
            logits[self._stop_tokens] = -MAX_BIAS

    def _draw_listed(self, excerpt: Excerpt, key: bytes) -> int | None:
        """None if it takes the whole row."""
        sampling = self._sampling
        count = 1 if sampling.temperature < GREEDY_BELOW else sampling.top_k
        if not excerpt.has_likeliest(max(count, 1)):
            return None
        if count > 0:
            return int(excerpt.ids[self._draw(excerpt.logits, key)])
        weights = relative_weights(excerpt.logits, sampling.temperature)
        if (kept := excerpt.passing(weights, sampling)) is None:
            return None
        return int(excerpt.ids[kept[crossing(weights[kept], uniforms(key, 1)[0])]])

    def _draw(self, logits: Floats, key: bytes) -> int:
        sampling = self._sampling
        if sampling.temperature < GREEDY_BELOW:
            return int(logits.argmax())
        if self._unfiltered:
            return draw_unfiltered(logits, sampling.temperature, key)
        ids, weights = candidates(logits, sampling)
        place = crossing(weights, uniforms(key, 1)[0])
        return place if ids is None else int(ids[place])
