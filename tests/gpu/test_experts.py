"""Every way that a routed expert can be computed, against plain torch."""

import os
import threading
import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from moeray.kernels.gpu.experts import SortedPairs
from moeray.kernels.gpu.scratch import Scratch
from moeray.workers.errors import ExpertsUnavailable, Unreadable
from moeray.workers.experts.staging import Descriptor
from moeray.workers.gpu.hot import REVIEW_TOKENS
from moeray.workers.gpu.popularity import HALF_LIFE_TOKENS, Popularity
from moeray.workers.planning.division import Division
from moeray.workers.planning.plan import RING_HEADER_BYTES, RING_SLOTS
from tests.gpu.reference import assert_near, unwritten
from tests.gpu.rig import NEVER, halve, load, streaming_from
from tests.workers.experts.calls import unreadable

LAYER, EXPERTS, THRESHOLD = 1, 8, 20
LIMIT = 0.04  # the expert workers round activations to 8 bits


@pytest.fixture
def rig(device, tiny, few_programs):
    def slot_for_one(card):
        return replace(card, ring_slot_bytes=RING_HEADER_BYTES + 3 * 96 * 64 * 2)

    def make(**settings):
        settings = {"stream_from": THRESHOLD, "edit": slot_for_one} | settings
        model, hosts = load(tiny[0], device, **settings)
        hosts.orders.clear()
        return model.cards[-1].experts, hosts

    return make


@pytest.fixture
def check(device, tiny):
    plain = tiny[1].model.layers[LAYER].mlp.experts

    def check(experts, tokens, among=range(EXPERTS)):
        generator = torch.Generator().manual_seed(tokens)

        def random(*shape):
            return torch.randn(shape, generator=generator).to(device)

        hidden, out = random(tokens, 64), unwritten(device, tokens, 64)
        weights, choices = random(tokens, len(among)).sigmoid().topk(2)
        ids = torch.tensor(among, dtype=torch.int32, device=device)[choices]
        with experts.mailbox.polled() if experts.mailbox else nullcontext():
            experts.submit(LAYER, hidden, ids, weights)
            experts.wait(out)
        hidden, ids, weights = hidden.cpu(), ids.cpu(), weights.cpu()
        gate, up = torch.einsum("tkrc,tc->tkr", plain.gate_up_proj[ids], hidden).chunk(2, -1)
        expected = torch.einsum("tkrc,tkc,tk->tr", plain.down_proj[ids], silu(gate) * up, weights)
        assert_near(out, expected, LIMIT)
        return out

    return check


def staged(hosts):
    return [expert for order in hosts.orders for expert in order.experts]


@pytest.mark.parametrize("hot", [0, 3])
def test_every_division_gives_the_sum(rig, check, hot):
    experts, hosts = rig(hot_experts=hot)
    check(experts, 2)
    check(experts, THRESHOLD - 1)
    assert (hosts.calls, staged(hosts)) == (2, [])
    check(experts, THRESHOLD)
    assert (hosts.calls, staged(hosts)) == (2, list(range(hot, EXPERTS)))
    hosts.orders.clear()
    experts.team.divide = halve
    check(experts, THRESHOLD)
    assert (hosts.calls, staged(hosts)) == (3, list(range(hot + 1, EXPERTS, 2)))
    assert hosts.lines == len(hosts.shards)  # the only calls that go through Ray


def test_only_tokens_that_chose_the_workers_experts_go_to_them(rig, check):
    experts, hosts = rig(division=lambda work: Division(np.array([7]), (np.arange(7),), 60))
    check(experts, THRESHOLD)
    _, rows, _ = experts._call.relayed
    assert 0 < len(rows) == experts._call.counts[7] == hosts.shards[0].counters()["expert_tokens"]


def test_the_size_of_groups_and_runs_changes_no_bit(rig, check, device):
    one_by_one, _ = rig()
    one_by_one.streamer.ops.scratch = Scratch(256 + 3 * 2 * (64 + 96), device)  # three pairs
    at_once, hosts = rig(edit=lambda card: card)
    assert torch.equal(check(one_by_one, THRESHOLD), check(at_once, THRESHOLD))
    assert len(hosts.orders) == 1


def test_a_second_card_streams_its_share_in_turns_with_the_first(rig, check, monkeypatch):
    monkeypatch.setattr("moeray.workers.gpu.bridge.BRIDGE_BYTES", 4096)  # several pieces
    shares = Division(np.array([0]), (np.array([1, 2, 3]), np.array([4, 5, 6, 7])), 60)
    experts, _ = rig(gpu_bytes=[2 << 30] * 2, division=lambda work: shares)
    turns, add = [], SortedPairs.add
    cards = [each.ops.scratch for each in experts.team.streamers]
    monkeypatch.setattr(SortedPairs, "add", lambda *a: turns.append(cards.index(a[1])) or add(*a))
    check(experts, THRESHOLD)
    size = experts.layers[LAYER].packed.nbytes
    assert [each.streamed_bytes // size for each in experts.team.streamers] == [3, 4]
    assert turns == [0, 1, 0, 1, 0, 1, 1]


def test_a_long_batch_is_relayed_in_pieces(rig, check, monkeypatch):
    monkeypatch.setattr("moeray.workers.experts.mailbox.RELAY_TOKENS", 8)
    experts, hosts = rig()
    check(experts, 19)
    assert hosts.calls == 3


def test_the_rates_are_measured_at_the_start(rig, check):
    experts, _ = rig(stream_from=None, gpu_bytes=[2 << 30] * 2, capacity={"step_tokens": 24})
    costs = experts.team.divide.keywords["costs"]
    assert min(costs.byte, costs.pair, costs.token, costs.staged_byte) > 0
    assert len(costs.cards) == 2 and all(min(vars(card).values()) > 0 for card in costs.cards)
    check(experts, THRESHOLD)


def test_experts_on_the_disk_are_relayed_and_streamed(rig, check):
    experts, hosts = rig(resident_experts=2)
    check(experts, 2)
    check(experts, THRESHOLD)
    assert hosts.calls and len(staged(hosts)) > 2
    for tokens, cause in ((10, "could not be read"), (THRESHOLD, "Check its disk")):
        with unreadable(hosts.shards[0].share.checkpoint), pytest.raises(Unreadable, match=cause):
            check(experts, tokens)


def test_pinned_experts_are_not_in_ram(rig, check):
    experts, hosts = rig(gpu_layers=1)
    check(experts, 2)
    check(experts, THRESHOLD)
    assert (hosts.calls, staged(hosts)) == (0, [])
    with pytest.raises(KeyError):
        next(hosts.shards[0].batches(LAYER, [0]))


@pytest.mark.parametrize("slow", ["staging", "copy", "compute"])
def test_delays_change_no_bit(device, rig, check, slow):
    if slow != "staging" and device.type != "cuda":
        pytest.skip("needs a GPU")
    shares = Division(np.arange(2), (np.arange(2, EXPERTS),), 60)
    assert len(shares.cards[0]) > RING_SLOTS
    experts, hosts = rig(division=lambda work: shares)
    expected = check(experts, THRESHOLD)  # compiling would hide a race
    check(experts, THRESHOLD + 1)  # so that the slots hold other answers

    def delay():
        if slow == "staging":
            time.sleep(0.2)
        else:
            with torch.cuda.stream(experts.streamer.ring.copy_stream if slow == "copy" else None):
                torch.cuda._sleep(20_000_000)

    hosts.stagers[1].before = delay
    assert torch.equal(check(experts, THRESHOLD), expected)


def test_streaming_recovers_from_a_failure_midway(rig, check):
    experts, hosts = rig()
    hosts.stagers[0].stages_left = 2
    hosts.stagers[1].before = lambda: time.sleep(0.1)  # it still has orders when the next begin
    with pytest.raises(ExpertsUnavailable, match="stopped"):
        check(experts, THRESHOLD)
    hosts.stagers[0].stages_left = NEVER
    check(experts, THRESHOLD, range(3, EXPERTS))
    hosts.restart()
    check(experts, THRESHOLD)
    assert hosts.lines == 3 * len(hosts.shards)


def test_a_line_that_was_given_up_on_is_not_opened(tmp_path):
    (tmp_path / "other").write_text("kept")
    with (tmp_path / "first").open("w") as file, (tmp_path / "other").open() as other:
        stale = Descriptor.of(file.fileno())
        os.dup2(other.fileno(), file.fileno())
        with pytest.raises(ExpertsUnavailable, match="given up"):
            stale.open("w")
    assert (tmp_path / "other").read_text() == "kept"


def test_a_frozen_worker_misses_the_rings_deadline(rig, check, monkeypatch):
    monkeypatch.setattr("moeray.workers.experts.staging.STAGE_SECONDS", 0.05)
    (experts, hosts), thaw = rig(), threading.Event()
    hosts.stagers[1].before = thaw.wait
    with pytest.raises(ExpertsUnavailable, match="deadline"):
        check(experts, THRESHOLD)
    thaw.set()
    monkeypatch.setattr("moeray.workers.experts.staging.STAGE_SECONDS", 30)
    check(experts, THRESHOLD)


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_experts_in_use_become_hot(rig, check, interrupted):
    experts, hosts = rig(hot_experts=2)
    experts.team.divide = streaming_from(NEVER)
    hot, favourites = experts.hot, [5, 7]
    hot.before_step(REVIEW_TOKENS)
    check(experts, THRESHOLD, favourites)
    if interrupted:
        hosts.stagers[0].stages_left = 1
        with pytest.raises(ExpertsUnavailable):
            hot.before_step(1)
        assert len(set(experts.residents[LAYER].held) & set(favourites)) == 1
        check(experts, THRESHOLD - 1)
        return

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


@pytest.mark.parametrize("failure", ["stopped", "deadline", "placement"])
@pytest.mark.parametrize("tokens", [1, THRESHOLD - 1])
def test_a_lost_expert_worker_voids_the_step_until_it_is_back(
    rig, check, failure, tokens, monkeypatch
):
    monkeypatch.setattr("moeray.workers.gpu.mailbox.DEADLINE_SECONDS", 1)
    experts, hosts = rig(division=lambda work: Division(np.arange(EXPERTS), ()))
    check(experts, tokens)
    if failure == "stopped":
        hosts.servers[1].close()
    elif failure == "deadline":
        hosts.servers[1]._servers.clear()
    else:
        hosts.restart(version=hosts.version + 1)
    with pytest.raises(ExpertsUnavailable, match=failure):
        check(experts, tokens)
    hosts.restart()
    check(experts, tokens)
