"""The coordinator, against hosts and attention workers that are slow to do as they are told."""

import random
from dataclasses import replace

import pytest

from moeray.cluster.hosts.coordinator import ABSENCE_SECONDS, Coordinator, Host
from moeray.cluster.hosts.identity import experts_identity
from moeray.cluster.status import Share, Status
from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.edits import copy_folder, edit_tensors

EXPERTS = 12


class World:
    def __init__(self, hosts, replicas=1, seed=0, **options):
        self.rng, self.now, self.loads = random.Random(seed), 0.0, 0
        self.shares, self.leaving, self.down = {}, set(), set()
        self.new_coordinator = lambda: Coordinator(EXPERTS, replicas, "weights", **options)
        self.coordinator = self.new_coordinator()
        self.tables = [self.coordinator.table] * 2  # as each attention worker has it
        for name in hosts:
            self.add(name)

    def add(self, name, **changes):
        self.shares[name] = replace(Share("moeray", "weights", EXPERTS, 1.0), **changes)

    def held(self):
        return {name: len(share.held) for name, share in self.shares.items()}

    @property
    def serves(self):
        """Whether each attention worker's table has a holder for each expert, and tells no lie."""
        return all(
            (live := set(names) - self.down) and all(e in self.shares[n].held for n in live)
            for table in self.tables
            for e, names in enumerate(table.holders)
        )

    def run(self, ticks=80, serving=False):
        for _ in range(ticks):
            self._tick()
            assert self.serves or not serving
        return self

    def _tick(self):
        self.now += ABSENCE_SECONDS / 100
        hosts = {
            name: Host(
                [Status("down") if name in self.down else Status("ready", isa="avx2", share=share)],
                name in self.leaving,
            )
            for name, share in self.shares.items()
        }
        versions = [table.version for table in self.tables]
        for name, wanted in self.coordinator.step(hosts, versions, self.now).items():
            share = self.shares[name]
            more = set(sorted(wanted - share.held)[: self.rng.randrange(2)])
            self.loads += len(more)
            self.shares[name] = replace(share, wanted=wanted, held=share.held & wanted | more)
        self.tables = [self.rng.choice([old, self.coordinator.table]) for old in self.tables]


@pytest.mark.parametrize("seed", range(10))
def test_hosts_come_and_go_with_no_gap_even_as_the_router_is_replaced(seed):
    world = World("ab", seed=seed).run()
    assert (world.held(), world.loads) == ({"a": 6, "b": 6}, 12)
    world.add("c")
    world.run(world.rng.randrange(8), serving=True)
    world.coordinator = world.new_coordinator()
    assert (world.run(serving=True).held(), world.loads) == ({"a": 4, "b": 4, "c": 4}, 16)
    world.leaving.add("a")
    assert (world.run(serving=True).held(), world.loads) == ({"a": 0, "b": 6, "c": 6}, 20)


def test_a_new_routers_table_is_not_taken_for_the_one_that_attention_has():
    def host(experts):
        share = Share("moeray", "weights", EXPERTS, 1.0, frozenset(experts), frozenset(experts))
        return Host([Status("ready", share=share)])

    old, new = (Coordinator(EXPERTS, 1, "weights") for _ in range(2))
    old.step({"a": host(range(EXPERTS))}, [], now=100)
    hosts = {"a": host(range(EXPERTS)), "b": host(range(6, EXPERTS))}
    new.step(hosts, [], now=101)  # it has yet to find the attention workers
    assert new.table.holders != old.table.holders and new.table.version > old.table.version
    assert len(new.step(hosts, [old.table.version], now=102)["a"]) == EXPERTS


@pytest.mark.parametrize(("room", "held"), [(4, {"a": 4, "b": 8}), (2, {"a": 2, "b": 6})])
def test_a_host_that_restarts_with_less_memory_is_given_only_what_fits(room, held):
    world = World("a")
    world.add("b", room=8)
    world.run().add("a", room=room)
    assert world.run().held() == held
    assert world.serves == (world.coordinator.error is None) == (room == 4)


def test_replicas_cover_for_a_host_at_once_and_a_short_absence_moves_nothing():
    world = World("abc", replicas=2).run()
    world.down.add("b")
    world.run(50, serving=True).down.clear()
    assert (world.run(serving=True).held(), world.loads) == (dict.fromkeys("abc", 8), 24)


def test_the_others_take_over_from_a_host_that_stays_away_and_give_back_on_its_return():
    world = World("abc").run()
    world.down.add("b")
    assert not world.run(50).serves
    assert (world.run(100).serves, world.loads) == (True, 16)
    world.down.clear()
    assert (world.run(serving=True).held(), world.loads) == (dict.fromkeys("abc", 4), 16)


def test_a_host_that_cannot_be_spared_goes_on_serving():
    world = World("")
    for name in "ab":
        world.add(name, room=8)
    world.run().leaving.add("a")
    assert world.run(serving=True).held() == {"a": 6, "b": 6}
    assert "8 of the 12" in world.coordinator.error
    world.add("c")
    assert world.run(serving=True).held() == {"a": 0, "b": 6, "c": 6}
    assert world.coordinator.error is None


def test_a_host_with_other_weights_or_arithmetic_gets_nothing():
    world = World("a")
    world.add("b", identity="a fine-tune")
    assert world.run().held() == {"a": 12, "b": 0}
    assert "other weights" in world.coordinator.refusals["b"]
    world = World("a", arithmetic=("avx2", 2)).run()
    assert "expert_workers: 2" in world.coordinator.refusals["a"] and not world.serves


def test_a_copy_has_the_same_identity_and_a_fine_tune_another(models, tmp_path):
    def identity(folder, quantize=None):
        return experts_identity(open_checkpoint(folder)[0], quantize)

    original, copy = models.folder("v3"), copy_folder(models.folder("v3"), tmp_path)
    assert identity(copy) == identity(original) != identity(original, "q8")
    edit_tensors(copy, lambda tensors: [t.mul_(1.01) for n, t in tensors.items() if "down" in n])
    assert identity(copy) != identity(original)
