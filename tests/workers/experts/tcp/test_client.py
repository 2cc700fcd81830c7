import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from moeray.kernels._native import HEADER_BYTES
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.mailbox import MailboxServer
from tests.workers.experts.calls import (
    CPUS,
    answer,
    assert_answers,
    assert_right,
    eventually,
    request,
)


def place_at_random(hosts, spec, rng):
    """Each expert on at least one of them."""
    held = rng.random((len(hosts), spec.routing.experts)) < 0.3
    held[rng.integers(len(hosts), size=held.shape[1]), np.arange(held.shape[1])] = True
    for host, row in zip(hosts, held, strict=True):
        host.hold(row.nonzero()[0].tolist())


@pytest.mark.parametrize("invariant", [False, True])
def test_any_placement_gives_the_whole_sum(start_host, connect, table_of, whole, invariant):
    hosts = [start_host((), workers, slot_tokens=50) for workers in (1, 2, 3)]
    experts, rng = connect(invariant=invariant), np.random.default_rng(0)
    for version, tokens in enumerate([1, 2, 7, 64, 65, 300]):
        place_at_random(hosts, whole.spec, rng)
        experts.follow(table_of(*hosts, version=version))
        assert_answers(experts, whole, tokens, seed=version)
        assert experts.version == version


def test_invariant_bits_depend_on_neither_placement_nor_batch(start_host, connect, table_of, whole):
    hosts = [start_host((), workers=2, slot_tokens=tokens) for tokens in (16, 50, None)]
    layer, *arrays = request(whole.spec, 100)
    expected = answer(connect(start_host(workers=2), invariant=True), (layer, *arrays))
    experts, rng = connect(invariant=True), np.random.default_rng(1)
    for size in 100, 1, 9, 70, 100:
        place_at_random(hosts, whole.spec, rng)
        experts.follow(table_of(*hosts))
        rows = rng.permutation(100)[:size]
        got = answer(experts, (layer, *(array[rows] for array in arrays)))
        np.testing.assert_array_equal(got, expected[rows])


def test_a_host_gets_only_the_tokens_it_needs(start_host, connect, whole):
    spec = whole.spec
    hosts = start_host([0]), start_host([1]), start_host(range(2, spec.routing.experts))
    experts = connect(*hosts)
    _, hidden, ids, _ = asked = request(spec, 10)
    ids[:] = -7
    ids[:3, 0], ids[2:6, 1] = 0, 1
    assert_right(answer(experts, asked), whole, asked)
    assert [host.counted("expert_tokens") for host in hosts] == [3, 4, 0]
    assert [host.counted("expert_calls") for host in hosts] == [1, 1, 0]
    counters, headers = experts.counters(), 2 * HEADER_BYTES
    assert counters["tcp_calls"] == 1
    assert counters["tcp_sent_bytes"] == headers + 7 * (hidden[0].nbytes + 2 * ids[0].nbytes)
    assert counters["tcp_received_bytes"] == headers + 7 * hidden[0].nbytes
    assert 0 < counters["transport_seconds"] <= counters["expert_wait_seconds"]

    ids[:] = -1
    assert not answer(experts, asked).any()


@pytest.mark.parametrize("shares_cores", [False, True])
def test_a_caller_sleeps_only_if_the_host_needs_its_cores(start_host, connect, whole, shares_cores):
    def sleeps():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    experts, asked = connect(start_host(shares_cores=shares_cores)), request(whole.spec, 8)
    assert_right(answer(experts, asked), whole, asked)
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CPUS[-1:])
    before = sleeps()
    for _ in range(100):
        answer(experts, asked)
    slept = sleeps() - before
    os.sched_setaffinity(0, own)
    assert (slept > 25) == shares_cores
    time.sleep(0.1)
    idle_since = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - idle_since < 0.05  # an idle host stops polling


def test_replicas_share_the_load(start_host, connect, whole):
    hosts = start_host(), start_host()
    experts = connect(*hosts)
    _, _, ids, _ = asked = request(whole.spec, 1)
    ids[:] = -1
    for ids[0, 0] in range(4):
        answer(experts, asked)
    assert [host.counted("expert_tokens") for host in hosts] == [2, 2]


@pytest.mark.parametrize("replicas", [False, True])
def test_a_drafted_token_gets_the_bits_that_it_would_alone(start_host, connect, whole, replicas):
    every = range(whole.spec.routing.experts)
    second = start_host(every if replicas else every[1::2])
    experts = connect(start_host(every[::2], workers=2), second)
    layer, *arrays = asked = request(whole.spec, 16)
    alone = [answer(experts, (layer, *(a[t : t + 1] for a in arrays)))[0] for t in range(16)]
    np.testing.assert_array_equal(answer(experts, asked), alone)


def test_replicated_experts_go_where_there_is_least_to_do(start_host, connect, whole):
    hosts = start_host([0, 1, 2]), start_host([0, 1])
    experts = connect(*hosts)
    _, _, ids, _ = asked = request(whole.spec, 22)
    ids[:] = -1
    ids[:, 0] = [0] * 4 + [1] * 6 + [2] * 12
    for _ in range(2):
        assert_right(answer(experts, asked), whole, asked)
    assert [host.counted("expert_tokens") for host in hosts] == [2 * 12, 2 * 10]


def test_a_lost_host_voids_one_call_where_replicas_cover(start_host, connect, table_of, whole):
    lost, other = start_host(), start_host()
    experts = connect(lost, other, invariant=True)
    asked = request(whole.spec, 20)
    before = answer(experts, asked)
    lost.close()
    with pytest.raises(ExpertsUnavailable, match="host0"):
        answer(experts, asked)
    assert experts.usable and list(experts.failures) == ["host0"]
    np.testing.assert_array_equal(answer(experts, asked), before)

    other.close()
    for message in "host1", "No host answers":
        with pytest.raises(ExpertsUnavailable, match=message):
            answer(experts, asked)
    assert not experts.usable
    experts.follow(table_of(start_host(), other))  # restarted, under the same version
    assert experts.usable
    np.testing.assert_array_equal(answer(experts, asked), before)


def test_a_holder_without_an_address_counts_as_failing(start_host, connect, table_of, whole):
    experts, table = connect(), table_of(start_host(), start_host([0]))
    assert not experts.usable
    experts.follow(replace(table, hosts={"host1": table.hosts["host1"]}))
    assert not experts.usable
    experts.follow(replace(table, hosts={"host0": table.hosts["host0"]}))
    assert_answers(experts, whole, 50)


@pytest.mark.parametrize("worker", [0, 1])
def test_an_expert_that_is_not_held_is_refused_until_it_is(start_host, connect, whole, worker):
    host = start_host(workers=2)
    experts, everything = connect(host), host.shards[0].held
    host.shards[worker].hold(everything - {3})
    with pytest.raises(ExpertsUnavailable, match="refused"):
        assert_answers(experts, whole, 50)
    eventually(lambda: "refused a trial call" in experts.failures["host0"])
    assert not experts.usable
    host.hold(everything)
    eventually(lambda: experts.usable)
    assert_answers(experts, whole, 50)


def test_a_host_serves_only_with_all_its_workers(start_host, connect, whole):
    host = start_host(workers=3)
    experts = connect(host)
    host.server.attach([host.siblings[0].address])
    with pytest.raises(ExpertsUnavailable, match="not attached"):
        assert_answers(experts, whole)
    host.attach()
    eventually(lambda: experts.usable)
    assert_answers(experts, whole)

    host.siblings[1].close()
    with pytest.raises(ExpertsUnavailable, match="has stopped"):
        assert_answers(experts, whole)
    host.siblings[1] = MailboxServer(host.shards[2], 1, 0)
    host.attach()
    eventually(lambda: experts.usable)
    assert_answers(experts, whole)


def test_experts_move_while_several_clients_ask(start_host, connect, table_of, whole):
    count = whole.spec.routing.experts
    moving = start_host(range(count // 2), workers=2)
    table = table_of(moving, start_host(range(count // 2, count)))

    def ask(tokens):
        experts = connect()
        experts.follow(table)
        for seed in range(12):
            assert_answers(experts, whole, tokens, seed)

    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(ask, tokens) for tokens in (1, 3, 100, 150)]
        while not all(each.done() for each in asking):
            moving.hold(range(count))
            moving.hold(range(count // 2))
        for each in asking:
            each.result()


@pytest.mark.parametrize("seed", range(3))
def test_open_calls_come_back_in_order_and_dropped_ones_never(start_host, connect, whole, seed):
    spec, rng = whole.spec, np.random.default_rng(seed)
    experts = connect(start_host(range(3)), start_host(range(3, spec.routing.experts)))
    for _ in range(6):
        calls = [request(spec, rng.choice([1, 5, 8000]), rng) for _ in range(rng.integers(1, 4))]
        for index, asked in enumerate(calls):
            asked[2][5:-5, 1:] = -1  # more bytes than sockets hold, and little arithmetic
            (experts.enqueue if index else experts.submit)(*asked)
        for asked in calls[: rng.integers(len(calls) + 1)]:
            experts.wait(got := np.empty_like(asked[1]))
            assert_right(got, whole, asked)
    assert_answers(experts, whole)


def test_a_callers_mistake_is_not_blamed_on_a_host(start_host, connect, whole):
    experts = connect(start_host())
    layer, hidden, ids, weights = request(whole.spec, 2)
    for bad in (
        (hidden[:, :32], ids, weights),
        (hidden, ids[:1], weights),
        (hidden, ids.astype(np.int64), weights),
        (hidden, ids + 1000, weights),
    ):
        with pytest.raises(ValueError):
            experts.submit(layer, *bad)
    assert_answers(experts, whole)
