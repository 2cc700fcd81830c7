"""Dividing a layer's routed experts between the CPU and the GPUs, so that all finish together."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.experts.mailbox import RELAY_TOKENS
from moeray.workers.models.step import Capacity
from moeray.workers.spec import Routing

Ids = NDArray[np.intp]


@dataclass(frozen=True)
class CardCosts:
    """In seconds. A pair is a token with one of its experts."""

    byte: float  # of an expert, across the bus
    pair: float
    token: float  # to this card from another, and its sum back


@dataclass(frozen=True)
class ExpertCosts:
    """In seconds, of the expert workers."""

    byte: float  # of an expert that they compute with
    pair: float
    token: float  # from a card to them, and its sum back
    staged_byte: float  # that they copy for a card
    cards: tuple[CardCosts, ...]


@dataclass(frozen=True)
class Division:
    cpu: Ids
    cards: tuple[Ids, ...]  # what each one streams
    seconds: float = 0.0

    @property
    def streams(self) -> bool:
        return any(map(len, self.cards))


@dataclass(frozen=True)
class Work:
    """One layer's, in a step."""

    counts: NDArray[np.int32]  # each expert's pairs; 0 if the card holds it
    held_pairs: int  # of the experts that it holds
    tokens: int
    expert_bytes: int
    card: int  # that has the layer
    most_relayed: int  # tokens, for whose sums that card has room


def divide(work: Work, costs: ExpertCosts) -> Division:
    """The CPU takes the least chosen: its time grows with the pairs, and the bus's does not."""
    order = np.flatnonzero(work.counts)
    order = order[np.argsort(work.counts[order], kind="stable")]
    # Each of these has an entry for every count of experts that the CPU might take.
    taken, pairs = np.arange(len(order) + 1), np.cumsum([0, *work.counts[order]])
    relayed, streamed = np.minimum(pairs, work.tokens), taken[::-1] * work.expert_bytes
    read = np.minimum(taken * np.ceil(relayed / RELAY_TOKENS), pairs) * work.expert_bytes
    cpu = read * costs.byte + pairs * costs.pair + relayed * costs.token
    cpu = np.where(relayed > work.most_relayed, np.inf, cpu + streamed * costs.staged_byte)

    others = sorted(set(range(len(costs.cards))) - {work.card}, key=lambda c: costs.cards[c].byte)
    own, options = costs.cards[work.card], []
    for helpers in (others[:count] for count in range(len(others) + 1)):
        cards = [costs.cards[at] for at in (work.card, *helpers)]
        alone = [np.maximum(streamed * c.byte, (pairs[-1] - pairs) * c.pair) for c in cards]
        speeds = 1 / np.maximum(alone, 1e-12)
        crossing = work.tokens * sum(card.token for card in cards[1:])
        gpu = 1 / speeds.sum(0) + crossing + relayed * costs.token + work.held_pairs * own.pair
        seconds = np.maximum(cpu, gpu)
        best = int(np.argmin(seconds + 1e-3 * cpu))  # of equals, the one that spares the CPU
        shares = np.zeros(len(costs.cards))
        shares[[work.card, *helpers]] = speeds[:, best]
        options.append((float(seconds[best]), best, shares))
    least, count, shares = min(options, key=lambda option: option[0])
    return Division(np.sort(order[:count]), _dealt(order[count:], shares), least)


def _dealt(experts: Ids, shares: NDArray[np.float64]) -> tuple[Ids, ...]:
    """In turns, so that each card gets its share of the pairs too."""
    cards = np.flatnonzero(shares)
    turns = (np.arange(len(experts))[:, None] + 0.5) / shares[cards]
    takers = cards[np.argsort(turns.ravel(), kind="stable")[: len(experts)] % len(cards)]
    return tuple(np.sort(experts[takers == card]) for card in range(len(shares)))


def even_work(tokens: int, active: float, experts: int, held: int, expert_bytes: int) -> Work:
    """With even routing, on the first card."""
    touched, cold = 1 - (1 - active / experts) ** tokens, experts - held
    pairs, count = tokens * active * cold / experts, max(round(cold * touched), 1)
    counts = np.diff(np.linspace(0, pairs, count + 1).round()).astype(np.int32)
    return Work(counts, round(tokens * active - pairs), tokens, expert_bytes, 0, tokens)


def fewest_streamed(
    routing: Routing, capacity: Capacity, expert_bytes: int, costs: ExpertCosts
) -> int:
    """The tokens from which a step streams any expert, or more than a step can have."""

    def streams(tokens: int) -> bool:
        work = even_work(tokens, routing.active, routing.experts, 0, expert_bytes)
        return divide(work, costs).streams

    return bisect_left(range(capacity.longest_step + 1), True, GRAPH_TOKENS + 1, key=streams)
