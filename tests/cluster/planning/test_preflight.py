import shutil
from types import SimpleNamespace

import pytest

from moeray.cluster.placement import place
from moeray.cluster.planning.preflight import advice, require_room_on_nodes
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import node_memory
from moeray.workers.machine.topology import discover
from tests.cluster.machines import GIB, machine, write_files

HUGE_PAGES, BALANCING = (
    "sys/kernel/mm/transparent_hugepage/enabled",
    "proc/sys/kernel/numa_balancing",
)


def placed(sysfs, allowed=range(32), **options):
    topology = discover(sysfs, allowed)
    return place(topology, threads=topology.default_threads, **options)


def test_a_node_too_small_for_its_workers_is_refused_though_the_host_has_room(tmp_path):
    sysfs = machine(tmp_path, cores=[8, 8], gib=[512, 128])
    nodes, needs = node_memory(sysfs), {"expert-0": 100 * GIB, "expert-1": 100 * GIB}
    with pytest.raises(UserError, match=r"node 1 needs 107.4 GB .* 103.1 GB .* --expert-workers 1"):
        require_room_on_nodes(placed(sysfs), needs, nodes)
    require_room_on_nodes(placed(sysfs, expert_workers=1), {"expert-0": 200 * GIB}, nodes)


def test_this_kernels_nodes_are_read():
    assert all(0 <= node.available <= node.total for node in node_memory().values())


@pytest.mark.parametrize(
    ("files", "shared", "allowed", "said"),
    [
        ({}, GIB, range(32), []),
        ({HUGE_PAGES: "always madvise [never]"}, GIB, range(32), ["echo madvise"]),
        ({BALANCING: 1}, GIB, range(32), ["numa_balancing=0"]),
        ({BALANCING: 1}, GIB, range(8), []),
        ({}, GIB, range(10), ["from 2 to 8 cores"]),
        ({}, 64 << 20, range(32), ["--shm-size"]),
    ],
)
def test_advice_says_what_to_change(tmp_path, monkeypatch, files, shared, allowed, said):
    sysfs = machine(tmp_path / "sys", cores=[8, 8], gib=[64, 64])
    good = {HUGE_PAGES: "always [madvise] never", BALANCING: 0, "dev/shm/file": ""}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=shared))
    notices = list(advice(placed(sysfs, allowed), root=write_files(tmp_path, good | files)))
    assert all(words in notice for words, notice in zip(said, notices, strict=True))
