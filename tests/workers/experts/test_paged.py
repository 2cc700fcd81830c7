"""Experts that stay on the disk, against a shard that has them all in RAM."""

import gc
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import ExpertsUnavailable, Unreadable
from moeray.workers.experts import disk, paged, residency
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.residency import Paging
from moeray.workers.load import load_model
from moeray.workers.planning.plan import Plan
from tests.support.oracle import random_tokens
from tests.support.running import CAPACITY, logits
from tests.workers.experts.calls import CPUS, answer, eventually, request, unreadable

SOURCES = {
    "Q4_K": lambda models: models.gguf("v3", type="Q4_K", split=True),
    "interleaved, with row scales": lambda models: models.gguf("v3", type="IQ4_KS_R4"),
    "FP8": lambda models: models.scaled("v3", "FP8")[0],
    "INT4": lambda models: models.scaled("v3", "INT4")[0],
    "NVFP4": lambda models: models.scaled("v3", "NVFP4")[0],
    "transposed, with biases": lambda models: models.folder("gpt-oss"),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a matrix has several pieces, a call several waves, and reads wait for buffers."""
    monkeypatch.setattr(disk, "PIECE_BYTES", 16 << 10)
    monkeypatch.setattr(paged, "WAVE_PAIRS", 40)
    monkeypatch.setattr(disk, "BUFFERS", 4)
    monkeypatch.setattr(residency, "SAVING_SECONDS", 0.01)


@pytest.fixture
def copy(models, tmp_path):
    return open_checkpoint(shutil.copy(models.gguf("v3", type="Q4_K"), tmp_path))[0]


def shard_of(checkpoint, resident=None, folder=None, **share):
    loader = Loader(ShardSlice(checkpoint, **share), ThreadPool(CPUS))
    paging = None if resident is None else Paging(resident, folder)
    shard = paged.open_shard(loader, checkpoint.spec.expert_layers, paging)
    shard.load()
    return shard


def ask(shard, *experts):
    """One token for each. Returns how many had to be read."""
    _, _, ids, _ = asked = request(shard.spec, len(experts))
    ids[:] = -1
    ids[:, 0] = experts
    before = shard.counters()["expert_misses"]
    answer(InProcessExperts(shard), asked)
    return shard.counters()["expert_misses"] - before


def assert_same(experts, whole, seeds):
    for seed in seeds:
        asked = request(whole.spec, (1, 0, 2, 1, 5, 300)[seed % 6], seed)
        assert np.array_equal(answer(experts, asked), answer(InProcessExperts(whole), asked))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("share", [{}, {"index": 1, "count": 3, "quantize": "q8"}])
def test_the_sums_are_the_same_to_the_last_bit(models, source, share):
    checkpoint = open_checkpoint(SOURCES[source](models))[0]
    whole = shard_of(checkpoint, **share)
    for resident in (0, 3):
        shard = shard_of(checkpoint, resident, **share)
        assert_same(InProcessExperts(shard), whole, range(12))
        assert shard.counters()["expert_misses"]


def test_a_model_gives_the_same_logits(copy):
    threads, tokens = ThreadPool(CPUS, invariant=True), random_tokens(40, 256)
    whole, some = (load_model(copy, Plan(CAPACITY, resident=n), threads) for n in (None, 4))
    assert np.array_equal(logits(some, tokens, 3), logits(whole, tokens))
    assert some.counters()["expert_hits"] and some.counters()["expert_misses"]


def test_a_call_reads_each_missing_expert_once(copy):
    shard, count = shard_of(copy, 3), copy.spec.routing.experts
    assert ask(shard, *[*range(count)] * 30) == count - 3
    size = sum(part.stored.nbytes for part in shard.share.parts(copy.spec.layers - 1, 0))
    assert shard.counters()["expert_disk_bytes"] == (count - 3) * size
    assert shard.counters()["expert_hits"] == 3


def test_the_most_used_stay_and_a_stranger_does_not_push_them_out(copy):
    shard = shard_of(copy, 2)
    assert [ask(shard, 6, 7) for _ in range(3)] == [2, 0, 0]
    assert [ask(shard, 5), ask(shard, 6, 7)] == [1, 0]
    assert [ask(shard, 5) for _ in range(6)][-1] == 0


def test_the_next_start_loads_those_that_were_used(copy, tmp_path, caplog):
    ask(first := shard_of(copy, 2, tmp_path), 6, 7)
    eventually(lambda: [*tmp_path.glob("expert-uses/" + "?" * 64)])
    del first
    [file] = tmp_path.glob("expert-uses/*")
    again = shard_of(copy, 2, tmp_path)
    file.write_bytes(b"damaged")
    fresh = shard_of(copy, 2, tmp_path)
    assert (ask(again, 6, 7), ask(fresh, 6, 7)) == (0, 2)
    assert "not taken up" in caplog.text


def test_reads_overlap_each_other_and_the_experts_in_ram(models, monkeypatch):
    shard, read = shard_of(open_checkpoint(SOURCES["FP8"](models))[0], 2), disk.Disk.read
    _, _, ids, _ = asked = request(shard.spec, paged.WAVE_PAIRS + 1)
    ids[:], out = -1, np.zeros_like(asked[1])
    ids[:, 0], ids[-1, 0] = 1, 5
    together, first = threading.Barrier(3, lambda: eventually(out[0].any), 60), iter(range(3))

    def held_up(*arguments):
        if next(first, None) is not None:
            together.wait()
        return read(*arguments)

    monkeypatch.setattr(disk.Disk, "read", held_up)
    shard.native.compute(shard.threads, *asked, out)
    assert out[-1].any() and shard.counters()["expert_misses"] == 1


def test_a_read_that_fails_among_others_leaves_no_half_of_an_expert(models, monkeypatch):
    checkpoint = open_checkpoint(SOURCES["FP8"](models))[0]
    whole, shard, read = shard_of(checkpoint), shard_of(checkpoint, 3), disk.Disk.read
    reads = iter(range(5))

    def cut_short(self, direct, path, offset, size):
        past_the_end = next(reads, None) is None
        return read(self, direct, path, path.stat().st_size if past_the_end else offset, size)

    with monkeypatch.context() as broken, pytest.raises(Unreadable, match="only a part"):
        broken.setattr(disk.Disk, "read", cut_short)
        ask(shard, *[5, 6, 7] * 20)
    assert_same(InProcessExperts(shard), whole, range(6))


@pytest.mark.parametrize("source", ["Q4_K", "FP8"])
def test_a_failed_read_fails_its_call_and_spoils_no_later_one(models, source, caplog):
    checkpoint = open_checkpoint(SOURCES[source](models))[0]
    whole, shard = shard_of(checkpoint), shard_of(checkpoint, 3)
    server = MailboxServer(shard, 1, 0)
    through_mailbox = MailboxExperts([server.address], 0, 0, ThreadPool(CPUS), True)
    for experts, message in ((InProcessExperts(shard), "be read: Bad"), (through_mailbox, "disk")):
        with unreadable(checkpoint), pytest.raises(Unreadable, match=message):
            _, _, ids, _ = asked = request(checkpoint.spec, 99)
            ids[:] = np.where(ids < 5, -1, ids)  # some take the places of idle ones
            answer(experts, asked)
        assert_same(experts, whole, range(6))
    server.close()
    assert any(f"{file} cannot be read" in caplog.text for file in checkpoint.files)


def test_a_call_before_the_load_gets_no_zeros(copy):
    shard = paged.open_shard(
        Loader(ShardSlice(copy), ThreadPool(CPUS)), copy.spec.expert_layers, Paging(2)
    )
    with pytest.raises(ExpertsUnavailable):
        ask(shard, 1)


def test_a_file_that_is_written_over_is_not_computed_with(copy):
    shard = shard_of(copy, 2)
    with copy.files[0].open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    with pytest.raises(Unreadable, match="has changed since the server started"):
        ask(shard, 5)


def test_a_file_that_is_replaced_is_still_read_as_it_was(copy):
    whole, shard = shard_of(copy), shard_of(copy, 2)
    copy.files[0].unlink()
    copy.files[0].write_bytes(b"another")
    assert_same(InProcessExperts(shard), whole, range(6))


def test_callers_take_turns_and_wrong_ids_are_refused(copy):
    whole, shard = shard_of(copy), shard_of(copy, 3)
    with ThreadPoolExecutor(3) as callers:
        seeds = (range(n, 18, 3) for n in range(3))
        list(callers.map(lambda own: assert_same(InProcessExperts(shard), whole, own), seeds))
    with pytest.raises(ValueError, match="out of range"):
        ask(shard, copy.spec.routing.experts)
    assert sorted(os.sched_getaffinity(0))[:2] == CPUS


def test_its_memory_goes_with_it(copy):
    shard = shard_of(copy, 2)
    ask(shard, 5)
    places = weakref.ref(shard._memory)
    del shard
    gc.collect()
    assert places() is None
