import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from moeray.cluster.placement import place
from moeray.cluster.planning.notices import slice_notices
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.experts.slices import imbalance, is_even
from moeray.workers.machine.cards import numa_node_of
from moeray.workers.machine.topology import bind, discover
from tests.cluster.machines import machine, write_files
from tests.workers.engine.fakes import SPEC


@pytest.fixture
def sysfs(tmp_path):
    return machine(tmp_path, cores=[4, 4], gib=[64, 64])


def members(topology, role, threads=None, **options):
    placement = place(topology, threads=threads or topology.default_threads, **options)
    return [(sorted(member.cpus), member.numa_node) for member in placement.of(role)]


def test_each_node_gets_an_expert_worker_on_its_whole_cores(sysfs):
    topology = discover(sysfs, range(16))
    assert members(topology, "expert") == [([0, 1, 2, 3], 0), ([4, 5, 6, 7], 1)]
    assert members(topology, "attention") == [(list(range(8)), None)]


def test_hyperthreads_come_after_cores_and_no_cpu_comes_twice(sysfs):
    topology = discover(sysfs, range(16))
    assert members(topology, "expert", 10) == [([0, 1, 2, 3, 8], 0), ([4, 5, 6, 7, 12], 1)]
    assert members(topology, "attention", 99) == [(list(range(16)), None)]


def test_a_worker_that_spans_nodes_is_bound_to_none(sysfs):
    topology = discover(sysfs, range(16))
    assert [node for _, node in members(topology, "expert", expert_workers=3)] == [0, None, 1]
    assert [node for _, node in members(topology, "expert", expert_workers=4)] == [0, 0, 1, 1]
    assert members(topology, "expert", expert_workers=0) == []


def test_only_allowed_cpus_are_used(sysfs):
    topology = discover(sysfs, {1, 9, 10})
    assert members(topology, "expert") == [([1, 10], None)]
    assert [cpus for cpus, _ in members(topology, "expert", expert_workers=3)] == [[1], [1], [10]]


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "20 10", "pod/app/cpu.max": "50 10"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "40", "cpu/cpu.cfs_period_us": "10"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 8),
    ],
)
def test_a_containers_quota_limits_the_default(sysfs, membership, files, threads):
    for name, text in {"membership": membership, **files}.items():
        (path := sysfs / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert discover(sysfs, range(16), sysfs / "fs/cgroup/membership").default_threads == threads


def test_a_kernel_without_numa_has_one_node(tmp_path):
    assert members(discover(tmp_path, range(2)), "expert") == [([0, 1], None)]


@pytest.mark.parametrize(
    ("cores", "gib", "nodes"),
    [
        ([48, 48], [512, 512], [0, 1]),
        ([43, 43, 42] * 2, [256] * 6, [0, 1, 2, 3, 4, 5]),
        ([24] * 8, [96] * 8, list(range(8))),
        ([8] * 4, [64, 0, 64, 0], [0, None, 2, None]),
        ([32, 32, 0], [256, 256, 512], [0, 1]),
    ],
    ids=["two sockets", "SNC3", "NPS4", "nodes without memory", "a node without CPUs"],
)
def test_each_node_with_cores_gets_one_worker_on_all_of_them(tmp_path, cores, gib, nodes):
    topology = discover(machine(tmp_path, cores, gib), range(2 * sum(cores)))
    ranges = [list(range(sum(cores[:n]), sum(cores[: n + 1]))) for n in range(len(nodes))]
    assert members(topology, "expert") == list(zip(ranges, nodes, strict=True))


def test_a_gpus_worker_keeps_cores_to_itself_unless_they_are_few(tmp_path):
    topology = discover(machine(tmp_path, [8, 8], [64, 64]), range(32))
    assert members(topology, "attention", gpu_nodes=[None]) == [([7, 15], None)]
    assert members(topology, "expert", gpu_nodes=[None]) == [([*range(7)], 0), ([*range(8, 15)], 1)]
    assert members(topology, "attention", 4, gpu_nodes=[None]) == [([0, 1, 8, 9], None)]


@pytest.mark.parametrize(("node", "cores"), [(5, [142, 143]), (0, [22, 23])])
def test_a_gpus_worker_runs_on_its_cards_node(tmp_path, node, cores):
    sysfs = machine(tmp_path, [24] * 8, [96] * 8, sockets=2)
    write_files(sysfs, {"bus/pci/devices/0000:c1:00.0/numa_node": node})
    found = numa_node_of("00000000:C1:00.0", sysfs)
    assert members(discover(sysfs, range(384)), "attention", gpu_nodes=[found]) == [(cores, node)]


def test_a_card_whose_node_is_unknown(tmp_path):
    write_files(tmp_path, {"bus/pci/devices/0000:c1:00.0/numa_node": -1})
    assert numa_node_of("00000000:C1:00.0", tmp_path) is None


def test_attention_spreads_its_memory_over_the_nodes_that_read_it(tmp_path):
    topology = discover(machine(tmp_path, [4] * 4, [64, 64, 0, 64]), range(32))
    [attention] = place(topology, threads=16).of("attention")
    assert attention.memory_nodes == (0, 1, 3)


@pytest.mark.parametrize("active", [8, 10])
@pytest.mark.parametrize(
    ("width", "format", "workers"),
    [
        (2048, "Q4_K", 8),
        (512, "Q4_K", 2),
        (512, "IQ2_S", 2),
        (512, "MXFP4", 8),
        (512, "FP8", 4),
        (640, "Q5_0", 8),
    ],
)
def test_nodes_join_up_for_experts_that_are_too_narrow(tmp_path, width, format, workers, active):
    down = StoredTensor(tmp_path, 0, format, 2048, width)
    spec = replace(SPEC, routing=replace(SPEC.routing, experts=512, active=active))
    checkpoint = Checkpoint((), spec, {"blk.0.ffn_down_exps.0": down})
    topology = discover(machine(tmp_path, [24] * 8, [96] * 8, sockets=2), range(384))
    experts = place(topology, threads=192, is_even=partial(is_even, checkpoint)).of("expert")
    assert len(experts) == workers and imbalance(checkpoint, workers) <= 1.2
    assert [node for member in experts for node in member.memory_nodes] == list(range(8))
    forced = place(topology, threads=192, expert_workers=8)
    assert bool([*slice_notices(checkpoint, forced)]) == (workers < 8)


def test_no_default_worker_spans_sockets(tmp_path):
    topology = discover(machine(tmp_path, [8] * 6, [96] * 6, sockets=2), range(96))
    experts = place(topology, threads=48, is_even=lambda _: False).of("expert")
    assert [member.memory_nodes for member in experts] == [(0, 1, 2), (3, 4, 5)]


def test_the_kernel_takes_an_interleaving():
    def bound():
        granted, maps = (
            bind([cpu.id], [cpu.node, cpu.node + 1]),
            Path("/proc/thread-self/numa_maps"),
        )
        return granted, maps.exists() and "interleave:" in maps.read_text()

    cpu = discover().cpus[0]
    granted, observed = ThreadPoolExecutor(1).submit(bound).result()
    assert granted == observed


def test_members_follow_a_replaced_pod_to_its_cpus(sysfs):
    placement = place(discover(sysfs, {0, 1, 4, 5}), threads=4)
    assert placement.on(discover(sysfs, range(16))) == placement
    moved = placement.on(discover(sysfs, {2, 3, 6, 7}))
    assert [(s.cpus, s.numa_node) for s in moved.of("expert")] == [((2, 3), 0), ((6, 7), 1)]


def test_the_kernel_takes_the_binding_and_passes_it_to_new_threads():
    cpu = discover().cpus[-1]

    def observe():
        maps = Path("/proc/thread-self/numa_maps")
        return os.sched_getaffinity(0), maps.exists() and f"bind:{cpu.node}" in maps.read_text()

    def bound():
        refused, granted = bind([cpu.id], [1000]), bind([cpu.id], [cpu.node])
        return refused, granted, ThreadPoolExecutor(1).submit(observe).result()

    refused, granted, observed = ThreadPoolExecutor(1).submit(bound).result()
    assert (refused, observed) == (False, ({cpu.id}, granted))
