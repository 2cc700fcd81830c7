import asyncio
from types import SimpleNamespace

import pytest

from moeray.cluster.api.backend import Unavailable
from moeray.cluster.fleet import Fleet
from moeray.cluster.link import LinkAddress, LinkServer
from moeray.cluster.placement import Placement, Seat
from moeray.cluster.status import Status
from moeray.workers.engine.messages import Request
from tests.cluster.scripted import ScriptedEngine
from tests.e2e.server import free_port


def test_a_dead_worker_that_still_counts_as_ready_is_passed_over(monkeypatch):
    live = LinkServer("127.0.0.1")
    live.start(ScriptedEngine(live.emit))
    addresses = [LinkAddress("127.0.0.1", free_port(), b""), live.address]

    def peer(seat):
        return SimpleNamespace(status=Status("ready", address=addresses[seat.index]))

    async def first_token(workers):
        fleet = Fleet(Status("ready"), dict)
        seats = [Seat(role="attention", index=index) for index in range(workers)]
        fleet.follow(Placement(seats=(Seat(role="router"), *seats)))
        stream = await fleet.open(Request("a", [1], max_tokens=1), live=True)
        return (await stream.take())[0].token

    monkeypatch.setattr("moeray.cluster.fleet.Peer", peer)
    assert asyncio.run(first_token(workers=2)) is not None
    with pytest.raises(Unavailable, match="answering"):
        asyncio.run(first_token(workers=1))
