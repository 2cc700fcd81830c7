"""DeepSeek-V3's header, on hosts with too little RAM."""

import re

import pytest

from benchmarks.make_model import write_hollow_v3
from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.described_hosts import topology_of
from moeray.cluster.planning.room import Room
from moeray.cluster.planning.summary import summarize, summarize_rates
from moeray.cluster.settings import Settings
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import NodeMemory
from moeray.workers.planning.plan import GB
from moeray.workers.planning.rates import Rates, Speeds

SPEEDS = Speeds(300e9, 12e12, 900e9, 150e12, 25e9)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    write_hollow_v3(path := tmp_path_factory.mktemp("v3") / "v3.gguf")

    def planned(gigabytes, numa_nodes=2, **flags):
        settings = Settings(model=str(path), **flags)
        return prepare(
            settings, int(gigabytes * GB), topology=topology_of(64, numa_nodes), find_gpus=False
        )

    return planned


@pytest.mark.parametrize("flags", [{}, {"gpu_memory": "24GB"}])
def test_it_fills_the_memory_keeps_a_long_context_and_says_what_that_costs(planned, flags):
    config = planned(400, **flags)
    plan = config.plan
    assert 0.97 * 400 * GB < plan.total_bytes <= 400 * GB
    assert 220 < plan.resident < 256 and plan.capacity.context >= 100_000
    assert f"all but the {plan.resident} most used of each layer's 256" in summarize(config)
    share = 1 - plan.resident / 256
    [notice] = [notice for notice in config.notices if notice.startswith(f"{share:.0%} of")]
    milliseconds = int(re.search(r"3 GB/s takes up to (\d+) ms", notice)[1])
    assert milliseconds == pytest.approx(share * 392 * 8 / 256 / 3 * 1000, rel=0.02)
    decode = Rates(config.checkpoint, plan, SPEEDS).decode(0)
    assert decode.seconds["the disk"] == pytest.approx(milliseconds / 1000, abs=1e-3)
    assert "bound by the disk" in (rates := summarize_rates(config, SPEEDS))
    assert "enough memory for all the experts" in rates


def test_a_model_that_fits_has_nothing_on_the_disk(planned):
    assert planned(450).plan.resident is None
    assert planned(450, resident_experts=100).plan.resident == 100


def test_a_useless_speed_is_refused_with_what_would_do(planned):
    with pytest.raises(UserError, match=r"as few as 0\.\d+ tokens a second") as refused:
        planned(200)
    needed, count = re.search(r"needs (\S+) GB. To .* (\d+)\.$", str(refused.value)).groups()
    assert planned(float(needed) + 0.1).plan.resident
    assert planned(200, resident_experts=int(count)).plan.total_bytes <= 200 * GB
    assert planned(200, disk_bandwidth=14).plan.disk_rate == 14e9


def test_asking_for_all_the_experts_refuses_instead(planned):
    with pytest.raises(UserError, match=r"The model needs 4\d\d\.\d GB"):
        planned(400, resident_experts=256)


def test_the_fullest_numa_node_sets_the_limit(planned, monkeypatch):
    free = [110 * GB, 110 * GB, 110 * GB, 88 * GB]
    nodes = {node: NodeMemory(128 * GB, size) for node, size in enumerate(free)}
    monkeypatch.setattr(Room, "described", lambda memory, _: Room(memory, nodes))
    config = planned(400, numa_nodes=4)
    assert 0.85 * free[3] < config.ram_bytes()["expert-3"] < free[3]


def test_transposed_experts_stay_in_ram(models):
    with pytest.raises(UserError, match="Transposed experts"):
        prepare(Settings(model=str(models.folder("gpt-oss")), resident_experts=1), 100 * GB)
