import pytest

from moeray.cluster.planning import gpu_memory, room
from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.room import Room
from moeray.cluster.settings import Settings
from moeray.cluster.status import HeldGpu, Status
from moeray.workers.errors import UserError
from moeray.workers.machine.cards import Card
from moeray.workers.machine.memory import NodeMemory
from moeray.workers.planning.plan import CUDA_BYTES, GB


@pytest.fixture(autouse=True)
def _a_host_that_is_nearly_full(monkeypatch):
    monkeypatch.setattr(room, "available_bytes", lambda: 2 * GB)
    monkeypatch.setattr(room, "total_bytes", lambda: 16 * GB)
    monkeypatch.setattr(room, "node_memory", lambda: dict.fromkeys((0, 1), NodeMemory(8 * GB, GB)))


def test_the_workers_that_a_plan_replaces_make_room_for_it(models):
    running = [Status(resident_bytes=5 * GB, numa_node=1), Status(resident_bytes=2 * GB)]
    found = Room.here(running=running)
    assert found.available == 9 * GB
    assert [node.available for node in found.nodes.values()] == [2 * GB, 7 * GB]
    settings = Settings(model=str(models.folder("v2")))
    with pytest.raises(UserError, match=r"but 2\.0 GB is available"):
        prepare(settings)
    assert prepare(settings, running=running).memory == 9 * GB


@pytest.mark.parametrize(
    ("budget", "usable"), [(20.5, 21), (21.5, 21.5), (24, 21 + CUDA_BYTES / GB)]
)
def test_and_on_their_gpus(budget, usable):
    cards = {1: Card("card", (8, 6), GB)}
    running = [Status(gpus=(HeldGpu(gpu, 20 * GB, int(budget * GB)),)) for gpu in (0, 1)]
    settings = Settings(model="m", device="cuda:1")
    assert gpu_memory.usable_gpu_bytes(settings, cards, running) == [pytest.approx(usable * GB)]


def test_stated_memory_counts_up_to_what_the_host_has(models):
    model = str(models.folder("v2"))
    assert prepare(Settings(model=model, memory="10GB")).memory == 10 * GB
    with pytest.raises(UserError, match=r"but 1\.0 GB is available"):
        prepare(Settings(model=model, memory="1GB"))
    with pytest.raises(UserError, match=r"--memory is 20\.0 GB, but this host or container has 16"):
        prepare(Settings(model=model, memory="20GB"))
