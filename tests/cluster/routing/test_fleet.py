import asyncio
import threading

from moeray.cluster.placement import Member
from moeray.cluster.routing.fleet import Fleet
from moeray.cluster.status import Status


class FakePeer:
    status = Status("ready")

    def __init__(self, answers):
        self._answers = answers

    def call(self, method, timeout):
        return self._answers.wait(30) and method


def test_a_frozen_worker_holds_up_only_the_calls_to_itself():
    thawed, awake = threading.Event(), threading.Event()
    awake.set()
    fleet = Fleet(Status("ready"), 1, None)
    fleet._peers = {
        Member(role="cache"): FakePeer(thawed),
        Member(role="attention"): FakePeer(awake),
    }

    async def run():
        stuck = [asyncio.create_task(fleet.call("cache", "list")) for _ in range(100)]
        await asyncio.sleep(0)
        assert await fleet.call("attention", "form") == await asyncio.to_thread(str, "form")
        assert not any(call.done() for call in stuck)
        thawed.set()
        assert set(await asyncio.gather(*stuck)) == {"list"}

    asyncio.run(run())
