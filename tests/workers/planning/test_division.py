"""Dividing a layer's experts, at DeepSeek-V3's sizes."""

from dataclasses import replace

import numpy as np
import pytest

from moeray.workers.models.step import Capacity
from moeray.workers.planning.division import (
    CardCosts,
    ExpertCosts,
    Work,
    divide,
    even_work,
    fewest_streamed,
)
from moeray.workers.spec import Routing

SIZE, EXPERTS = 27_000_000, 256
CARD = CardCosts(byte=1 / 25e9, pair=88e6 / 150e12, token=2e-6)
COSTS = ExpertCosts(1 / 300e9, 88e6 / 10e12, 4e-6, 1 / 70e9, (CARD,))


def skewed(tokens, seed=0):
    random = np.random.default_rng(seed)
    counts = random.multinomial(8 * tokens, random.dirichlet(np.full(EXPERTS, 0.5)))
    return Work(counts.astype(np.int32), 0, tokens, SIZE, 0, tokens)


@pytest.mark.parametrize("seed", range(20))
def test_each_chosen_expert_goes_to_one_place_and_the_least_chosen_to_the_cpu(seed):
    random = np.random.default_rng(seed)
    cards = tuple(replace(CARD, byte=random.uniform(0.5, 4) / 25e9) for _ in range(1 + seed % 3))
    work = skewed(int(2 ** random.uniform(4.1, 15)), seed)
    work = replace(work, card=seed % len(cards), most_relayed=min(work.tokens, 2048))
    division = divide(work, replace(COSTS, cards=cards))
    streamed = np.concatenate(division.cards)
    assert sorted([*division.cpu, *streamed]) == np.flatnonzero(work.counts).tolist()
    assert work.counts[division.cpu].max(initial=0) <= work.counts[streamed].min(initial=1 << 30)
    assert min(work.tokens, work.counts[division.cpu].sum()) <= work.most_relayed


def test_both_together_are_faster_than_either_alone():
    work = skewed(4096)
    chosen, division = np.count_nonzero(work.counts), divide(work, COSTS)
    on_cpu, streamed = work.counts.sum() * COSTS.pair, chosen * SIZE * CARD.byte
    assert division.seconds < 0.7 * min(on_cpu, streamed)


def test_a_faster_cpu_takes_more():
    slow, fast = (divide(skewed(4096), replace(COSTS, pair=COSTS.pair * n)) for n in (10, 1))
    assert 0 < len(slow.cpu) < len(fast.cpu)


def test_cards_share_by_the_speed_of_their_buses_unless_crossing_costs_more():
    work = replace(even_work(8192, 8, EXPERTS, 0, SIZE), most_relayed=0)
    half = replace(CARD, byte=2 * CARD.byte)
    assert [*map(len, divide(work, replace(COSTS, cards=(CARD, half))).cards)] == [171, 85]
    far = replace(half, token=1e-3)
    assert [*map(len, divide(work, replace(COSTS, cards=(CARD, far))).cards)] == [256, 0]


def test_small_steps_stream_nothing():
    routing, capacity = Routing(EXPERTS, 8, "softmax", False), Capacity(0, 0, 2048)
    fewest = fewest_streamed(routing, capacity, SIZE, COSTS)
    assert 17 < fewest < 2048
    for tokens in (fewest - 1, fewest):
        assert divide(even_work(tokens, 8, EXPERTS, 0, SIZE), COSTS).streams == (tokens == fewest)
