"""Every way that a routed expert can be computed, against plain torch."""

import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.gpu.hot import REVIEW_TOKENS
from moeray.workers.gpu.popularity import HALF_LIFE_TOKENS, Popularity
from moeray.workers.gpu.threshold import crossing
from moeray.workers.planning.plan import RING_HEADER_BYTES, RING_SLOTS
from tests.gpu.reference import assert_near, unwritten
from tests.gpu.rig import load

LAYER, EXPERTS, THRESHOLD = 1, 8, 20
LIMIT = 0.04  # the expert workers round activations to 8 bits


@pytest.fixture
def rig(device, tiny, few_programs):
    def slot_for_one(card):
        return replace(card, ring_slot_bytes=RING_HEADER_BYTES + card.packed[LAYER].nbytes)

    def make(**settings):
        model, hosts = load(tiny[0], device, stream_from=THRESHOLD, edit=slot_for_one, **settings)
        hosts.orders.clear()
        return model.parts[0].experts, hosts

    return make


@pytest.fixture
def check(device, tiny, random):
    plain = tiny[1].model.layers[LAYER].mlp.experts

    def check(experts, tokens, among=range(EXPERTS)):
        hidden, out = random(tokens, 64), unwritten(device, tokens, 64)
        weights, choices = random(tokens, len(among)).sigmoid().topk(2)
        ids = torch.tensor(among, dtype=torch.int32, device=device)[choices]
        polling = experts.mailbox and tokens <= GRAPH_TOKENS
        with experts.mailbox.polled() if polling else nullcontext():
            experts.submit(LAYER, hidden, ids, weights)
            experts.wait(out)
        hidden, ids, weights = hidden.cpu(), ids.cpu(), weights.cpu()
        gate, up = torch.einsum("tkrc,tc->tkr", plain.gate_up_proj[ids], hidden).chunk(2, -1)
        expected = torch.einsum("tkrc,tkc,tk->tr", plain.down_proj[ids], silu(gate) * up, weights)
        assert_near(out, expected, LIMIT)

    return check


def staged(hosts):
    return [expert for order in hosts.orders for expert in order.experts]


@pytest.mark.parametrize("hot", [0, 3])
def test_both_sides_of_the_threshold_give_the_sum(rig, check, hot):
    experts, hosts = rig(hot_experts=hot)
    check(experts, 2)
    assert hosts.experts.calls == 0
    check(experts, THRESHOLD - 1)
    assert (hosts.experts.calls, staged(hosts)) == (1, [])
    check(experts, THRESHOLD)
    assert (hosts.experts.calls, staged(hosts)) == (1, list(range(hot, EXPERTS)))


def test_a_long_batch_is_relayed_in_pieces(rig, check, monkeypatch):
    monkeypatch.setattr("moeray.workers.gpu.relay.RELAY_TOKENS", 8)
    experts, hosts = rig()
    check(experts, 19)
    assert hosts.experts.calls == 3


def test_pinned_experts_are_not_in_ram(rig, check):
    experts, hosts = rig(gpu_layers=1)
    check(experts, 2)
    check(experts, THRESHOLD)
    assert (hosts.experts.calls, staged(hosts)) == (0, [])
    with pytest.raises(KeyError):
        hosts.shards[0].slice(LAYER, 0)


@pytest.mark.parametrize("slow", ["staging", "copy", "compute"])
def test_streaming_is_right_under_delays(cuda, rig, check, slow, monkeypatch):
    assert RING_SLOTS < EXPERTS
    experts, hosts = rig()
    check(experts, THRESHOLD)  # compiling would hide a race
    stager = hosts.stagers[0].stage

    def delayed(order):
        if slow == "staging":
            time.sleep(0.01)
        else:
            with torch.cuda.stream(experts.ring.copy_stream if slow == "copy" else None):
                torch.cuda._sleep(20_000_000)
        stager(order)

    monkeypatch.setattr(hosts.stagers[0], "stage", delayed)
    for _ in range(2):
        check(experts, 2 * THRESHOLD)


def test_streaming_recovers_from_a_failure_midway(rig, check):
    experts, hosts = rig()
    hosts.stages_left = 2
    with pytest.raises(ExpertsUnavailable):
        check(experts, THRESHOLD)
    hosts.stages_left = EXPERTS
    check(experts, THRESHOLD)
    with pytest.raises(ValueError, match="overtaken"):
        hosts.stagers[0].stage(hosts.orders[0])


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_experts_in_use_become_hot(rig, check, interrupted):
    experts, hosts = rig(hot_experts=2)
    experts.stream_from = 1000
    hot, favourites = experts.hot, [5, 7]
    hot.before_step(REVIEW_TOKENS)
    check(experts, THRESHOLD, favourites)
    if interrupted:
        hosts.stages_left = 1
        with pytest.raises(ExpertsUnavailable):
            hot.before_step(1)
        assert len(set(experts.residents[LAYER].held) & set(favourites)) == 1
        return check(experts, THRESHOLD - 1)

    hot.before_step(REVIEW_TOKENS)
    assert sorted(experts.residents[LAYER].held) == favourites
    check(experts, 2, favourites)
    hot.before_step(1)
    assert (hot.choices, hot.hits, hot.swaps) == (2 * THRESHOLD + 4, 4, 2)


def test_popularity_ignores_chance_and_forgets_the_past():
    popularity, held = Popularity(2, 3), {1: np.array([0])}
    popularity.observe(np.array([[0, 0, 9999], [1000, 1030, 0]]), 1000)
    assert popularity.swaps(held, 8) == []
    popularity.observe(np.array([[0, 0, 0], [0, 0, 100]]), 10 * HALF_LIFE_TOKENS)
    assert [(s.layer, s.place, s.expert) for s in popularity.swaps(held, 8)] == [(1, 0, 2)]


@pytest.mark.parametrize(("streamed", "tokens"), [(1, 17), (310, 300), (2068, 2048)])
def test_the_threshold_is_where_both_ways_take_as_long(streamed, tokens):
    assert crossing(lambda tokens: 10 + tokens, streamed, 1024) == tokens


@pytest.mark.parametrize("failure", ["stopped", "deadline", "placement"])
def test_a_lost_expert_worker_voids_the_step_until_it_is_back(rig, check, failure, monkeypatch):
    monkeypatch.setattr("moeray.workers.gpu.mailbox.DEADLINE_SECONDS", 1)
    experts, hosts = rig()
    check(experts, 1)
    if failure == "stopped":
        hosts.servers[1].close()
    elif failure == "deadline":
        hosts.servers[1]._servers.clear()
    else:
        hosts.restart(version=hosts.version + 1)
    with pytest.raises(ExpertsUnavailable, match=failure):
        check(experts, 1)
    hosts.restart()
    check(experts, 1)
