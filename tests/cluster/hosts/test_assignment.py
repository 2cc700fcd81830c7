import random
from collections import Counter

import pytest

from moeray.cluster.hosts.assignment import Room, assign
from moeray.workers.errors import UserError


def alike(names):
    return dict.fromkeys(names, Room(256, 100.0))


def sizes(shares):
    return [len(share) for share in shares.values()]


def loaded(before, after):
    return {host: len(share - before.get(host, set())) for host, share in after.items()}


def test_shares_follow_bandwidth_until_memory_runs_out():
    rooms = {"a": Room(256, 100), "b": Room(256, 300)}
    assert sizes(assign(256, rooms, {})) == [64, 192]
    assert sizes(assign(256, rooms | {"b": Room(100, 300)}, {})) == [156, 100]
    with pytest.raises(UserError, match="200 of the 256"):
        assign(256, dict.fromkeys("ab", Room(100, 1)), {})


@pytest.mark.parametrize("replicas", [1, 2])
def test_only_a_new_hosts_share_is_loaded_and_only_a_lost_ones_again(replicas):
    three = assign(240, alike("abc"), {}, replicas)
    four = assign(240, alike("abcd"), three, replicas)
    assert loaded(three, four) == {"a": 0, "b": 0, "c": 0, "d": 60 * replicas}
    assert assign(240, alike("abcd"), four, replicas) == four
    assert sum(loaded(four, assign(240, alike("acd"), four, replicas)).values()) == 60 * replicas


@pytest.mark.parametrize("seed", range(40))
def test_any_hosts_cover_every_expert_within_their_memory(seed):
    rng = random.Random(seed)
    experts, replicas, held = rng.randint(1, 40), rng.randint(1, 3), {}
    for _ in range(5):
        names = rng.sample("abcdef", rng.randint(1, 6))
        rooms = {name: Room(rng.randint(0, 2 * experts), rng.uniform(1, 9)) for name in names}
        if sum(room.experts for room in rooms.values()) < experts:
            continue
        held = assign(experts, rooms, held, replicas)
        copies = Counter(expert for share in held.values() for expert in share)
        assert sorted(copies) == list(range(experts)) and max(copies.values()) <= replicas
        assert all(len(held[name]) <= room.experts for name, room in rooms.items())
        assert min(copies.values()) >= min(
            replicas, sum(r.experts >= experts for r in rooms.values())
        )
