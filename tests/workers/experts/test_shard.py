import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import expert_bytes
from moeray.workers.experts.slices import expert_slice
from tests.support.running import make_shard
from tests.workers.experts.calls import CPUS, answer, request


@pytest.fixture(scope="module")
def checkpoint(models):
    return open_checkpoint(models.gguf("v3"))[0]


def ask(shard, *experts):
    """One token for each."""
    _, _, ids, _ = asked = request(shard.spec, len(experts))
    ids[:] = -1
    ids[:, 0] = experts
    return answer(InProcessExperts(shard), asked)


def mapping_of(shard, expert):
    memory = next(shard.batches(shard.layers[0], [expert]))[expert][0].panels
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return weakref.ref(memory.obj)


@pytest.mark.parametrize("workers", [1, 2, 3, 6, 12])
@pytest.mark.parametrize(("format", "width", "block"), [("Q4_K", 2048, 256), ("Q5_0", 1408, 32)])
def test_slices_cover_each_expert_in_whole_blocks_and_even_out(workers, format, width, block):
    down = StoredTensor(Path(), 0, format, 64, width)
    held = [0] * workers
    for expert in range(workers):
        slices = [expert_slice(down, expert, index, workers) for index in range(workers)]
        assert [column for part in slices for column in part] == list(range(width))
        assert all(len(part) % block == 0 for part in slices)
        assert max(map(len, slices)) - min(map(len, slices)) <= block
        held = [total + len(part) for total, part in zip(held, slices, strict=True)]
    assert held == [width] * workers


def test_hold_loads_only_the_missing_and_unmaps_the_rest(checkpoint):
    whole = make_shard(checkpoint, ThreadPool(CPUS))
    stored = sum(t.nbytes for name, t in checkpoint.tensors.items() if name.endswith("_exps.0"))
    shard = make_shard(checkpoint, ThreadPool(CPUS), experts=[1, 2])
    leaving, staying = mapping_of(shard, 1), mapping_of(shard, 2)
    assert len(leaving()) == expert_bytes(checkpoint, None)
    shard.hold([2, 5, 6])
    assert shard.held == {2, 5, 6}
    assert shard.counters()["expert_loaded_bytes"] == 4 * stored
    assert leaving() is None and staying() is mapping_of(shard, 2)()
    np.testing.assert_array_equal(ask(shard, 2, 5, 6), ask(whole, 2, 5, 6))
    with pytest.raises(ExpertsUnavailable, match="Expert 1 is not held"):
        ask(shard, 2, 1)


def test_a_failed_hold_changes_nothing(checkpoint, tmp_path):
    name = f"blk.{checkpoint.spec.layers - 1}.ffn_down_exps.3"
    tensors = {**checkpoint.tensors, name: replace(checkpoint.tensors[name], path=tmp_path / "no")}
    broken = replace(checkpoint, tensors=tensors, files=(*checkpoint.files, tmp_path / "no"))
    shard = make_shard(broken, ThreadPool(CPUS), experts=[0])
    before = ask(shard, 0)
    for experts, error in ([2, 3], OSError), ([-1], ValueError), ([1000], ValueError):
        with pytest.raises(error):
            shard.hold(experts)
        assert shard.held == {0}
        np.testing.assert_array_equal(ask(shard, 0), before)


def test_the_old_experts_serve_until_the_new_are_all_there(checkpoint):
    loading, resume = threading.Event(), threading.Event()

    def progress(_):
        if resume.is_set():
            return
        loading.set()
        resume.wait(60)

    resume.set()
    shard = make_shard(checkpoint, ThreadPool(CPUS), progress=progress, experts=[0])
    before = ask(shard, 0)
    resume.clear()
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(shard.hold, [1])
        assert loading.wait(60)
        np.testing.assert_array_equal(ask(shard, 0), before)
        resume.set()
        moving.result()
    assert ask(shard, 1).any()


@pytest.mark.parametrize("quantize", [None, "q4"])
def test_counters_and_sizes_add_up_over_slices(checkpoint, quantize):
    layer, count = checkpoint.spec.layers - 1, 3
    shards = [make_shard(checkpoint, ThreadPool(CPUS), i, count, quantize) for i in range(count)]
    for shard in shards:
        ask(shard, 4, 4, 7)
        ask(shard, 7)
    counters = [shard.counters() for shard in shards]
    assert [(c["expert_calls"], c["expert_tokens"]) for c in counters] == [(2, 4)] * count
    assert all(c["expert_seconds"] > 0 for c in counters)
    read = sum(c["expert_bytes"] for c in counters)
    assert read == 3 * expert_bytes(checkpoint, quantize, [layer])
    held = sum(ShardSlice(checkpoint, i, count, quantize).nbytes() for i in range(count))
    assert held == checkpoint.spec.routing.experts * expert_bytes(checkpoint, quantize)
