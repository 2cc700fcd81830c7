import pytest

from moeray.cluster.placement import place
from moeray.workers.topology import discover


@pytest.fixture
def sysfs(tmp_path):
    """Two sockets of four cores, each with two hyperthreads, as Linux numbers them."""
    files = {"node/node0/cpulist": "0-3,8-11", "node/node1/cpulist": "4-7,12-15"}
    files["node/has_memory"] = "0-1"
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in files.items():
        (path := tmp_path / "devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return tmp_path


def seats(topology, role, threads=None, **options):
    placement = place(topology, threads=threads or topology.default_threads, **options)
    return [(sorted(seat.cpus), seat.numa_node) for seat in placement.of(role)]


def test_each_node_gets_an_expert_worker_on_its_whole_cores(sysfs):
    topology = discover(sysfs, range(16))
    assert seats(topology, "expert") == [([0, 1, 2, 3], 0), ([4, 5, 6, 7], 1)]
    assert seats(topology, "attention") == [(list(range(8)), None)]


def test_hyperthreads_come_after_cores_and_no_cpu_comes_twice(sysfs):
    topology = discover(sysfs, range(16))
    assert seats(topology, "expert", 10) == [([0, 1, 2, 3, 8], 0), ([4, 5, 6, 7, 12], 1)]
    assert seats(topology, "attention", 99) == [(list(range(16)), None)]


def test_a_worker_that_spans_nodes_is_bound_to_none(sysfs):
    topology = discover(sysfs, range(16))
    assert [node for _, node in seats(topology, "expert", expert_workers=3)] == [0, None, 1]
    assert [node for _, node in seats(topology, "expert", expert_workers=4)] == [0, 0, 1, 1]
    assert seats(topology, "expert", expert_workers=0) == []


def test_only_allowed_cpus_are_used(sysfs):
    topology = discover(sysfs, {1, 9, 10})
    assert seats(topology, "expert") == [([1, 10], None)]
    assert [cpus for cpus, _ in seats(topology, "expert", expert_workers=3)] == [[1], [1], [10]]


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
    assert seats(discover(tmp_path, range(2)), "expert") == [([0, 1], None)]
