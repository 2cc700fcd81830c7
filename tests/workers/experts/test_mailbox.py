import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from tests.support.running import make_shard
from tests.workers.experts.calls import CPUS, assert_answers, eventually, request

PLACEMENT = 5


@pytest.fixture(scope="module")
def servers(checkpoint):
    shards = [make_shard(checkpoint, ThreadPool(CPUS), index, 3) for index in range(3)]
    servers = [MailboxServer(shard, 2, PLACEMENT) for shard in shards]
    yield servers
    for server in servers:
        server.close()


def client(addresses, index=0, placement=PLACEMENT, shares_cores=True, **options):
    return MailboxExperts(addresses, index, placement, ThreadPool(CPUS), shares_cores, **options)


@pytest.mark.parametrize("shares_cores", [True, False])
def test_slices_add_up_for_clients_that_ask_at_once(servers, whole, shares_cores):
    def ask(index):
        experts = client([s.address for s in servers], index, shares_cores=shares_cores)
        for seed, tokens in enumerate([1, 200, 2, 8] * 3):
            assert_answers(experts, whole, tokens, seed + 100 * index)
        counters = experts.counters()
        assert 0 < counters["transport_seconds"] < counters["expert_wait_seconds"]
        return counters["mailbox_calls"]

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(ask, range(2))) == [12, 12]


def test_a_recorded_step_sends_what_does_not_fit_a_slot_the_other_way(servers, whole):
    threads, large = whole.threads, InProcessExperts(whole)
    experts = MailboxExperts([s.address for s in servers], 0, PLACEMENT, threads, True, large)
    layer, hidden, ids, weights = request(whole.spec, servers[0].address.tokens + 1)
    ids[1:] = -1
    got, expected = np.empty((2, *hidden.shape), np.float32)
    ops = CpuOps(threads)
    for _ in range(2):
        hidden[:] *= 2
        ops.run(1, [], lambda: (experts.submit(layer, hidden, ids, weights), experts.wait(got)))
        whole.compute(layer, hidden, ids, weights, expected)
        np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())
    assert experts.counters()["mailbox_calls"] == 0


@pytest.mark.skipif(len(CPUS) < 2, reason="the first CPU's twin is the caller")
def test_threads_wake_their_twins_on_the_other_side(checkpoint, whole):
    shard, threads = make_shard(checkpoint, ThreadPool(CPUS[:2])), ThreadPool(CPUS[:2])
    server = MailboxServer(shard, 1, 0)
    experts = MailboxExperts([server.address], 0, 0, threads, True)

    def both_have():
        assert_answers(experts, whole, 100)
        return threads.wake_ups()[1] and shard.threads.wake_ups()[1]  # it has no children

    eventually(both_have)
    server.close()


def test_another_placement_is_refused(servers, whole):
    with pytest.raises(ExpertsUnavailable, match="placement"):
        assert_answers(client([s.address for s in servers], placement=PLACEMENT + 1), whole)


def test_a_bad_request_leaves_the_server_serving(servers, whole):
    experts = client([s.address for s in servers])
    layer, hidden, ids, weights = request(whole.spec, 2)
    experts.submit(layer, hidden, ids + 1000, weights)
    with pytest.raises(ValueError, match="refused"):
        experts.wait(np.empty_like(hidden))
    assert_answers(experts, whole)


def serve(checkpoint, pipe):
    server = MailboxServer(make_shard(checkpoint, ThreadPool(CPUS)), 1, PLACEMENT)
    pipe.send(server.address)
    pipe.recv()


@pytest.fixture
def start_worker(checkpoint):
    context, started = multiprocessing.get_context("spawn"), []

    def start():
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(checkpoint, theirs))
        process.start()
        theirs.close()
        started.append((process, ours))
        return process, ours.recv()

    yield start
    for process, _ in started:
        process.kill()
        process.join()


def test_a_late_reply_is_not_taken_for_the_next_and_a_dead_worker_is_noticed(start_worker, whole):
    process, address = start_worker()
    impatient = client([address], timeout=0.2)
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    with pytest.raises(ExpertsUnavailable, match="deadline"):
        assert_answers(impatient, whole, seed=1)
    os.kill(process.pid, signal.SIGCONT)
    experts = client([address])
    assert_answers(experts, whole, seed=2)

    process.kill()
    process.join()
    with pytest.raises(ExpertsUnavailable, match="has stopped"):
        assert_answers(experts, whole)
    with pytest.raises(ExpertsUnavailable, match="is gone"):
        experts.attach([address])
    experts.attach([start_worker()[1]])
    assert_answers(experts, whole, seed=3)


def test_it_needs_no_memfd_create_of_pythons_own(whole, monkeypatch):
    monkeypatch.delattr("os.memfd_create")  # as in conda's builds
    MailboxServer(whole, 1, PLACEMENT).close()
