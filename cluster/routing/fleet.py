"""The router's view of the workers: the `Backend` behind the HTTP API."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.cluster.channels.stream import Stream, Unavailable
from moeray.cluster.hosts.coordinator import Coordinator
from moeray.cluster.hosts.watcher import HostWatcher
from moeray.cluster.logs import WorkerLog
from moeray.cluster.placement import Member, Placement
from moeray.cluster.routing.dispatcher import Dispatcher
from moeray.cluster.status import Report, Status
from moeray.workers.engine.messages import Request
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import resident_bytes

COUNTERS_SECONDS = 0.8  # a worker slower than this is left out of one scrape
CALL_SECONDS = 60
CALLS_AT_ONCE = 8  # for each role, so that a frozen worker holds up only calls to itself
PROBES_AT_ONCE = 64


class Fleet:
    def __init__(self, own: Status, recovery: float, coordinator: Coordinator | None) -> None:
        self.own = own
        self.log: WorkerLog | None = None
        self._version = 0
        self._peers: dict[Member, Peer] = {}
        self._dispatcher = Dispatcher(self.reports, recovery)
        self._hosts = coordinator and HostWatcher(coordinator, lambda: self._of("attention"))
        self._callers = defaultdict[str, ThreadPoolExecutor](
            partial(ThreadPoolExecutor, CALLS_AT_ONCE, "call")
        )
        self._probes = ThreadPoolExecutor(PROBES_AT_ONCE, "probe")
        self._measuring: asyncio.Future[list[Report]] | None = None

    @property
    def placement_version(self) -> int:
        return self._hosts.coordinator.table.version if self._hosts else self._version

    def follow(self, placement: Placement) -> None:
        self._version = placement.version
        self.own = replace(self.own, build=placement.member("router").build)
        members = [member for member in placement.members if member.role != "router"]
        self._peers = {member: self._peers.get(member) or Peer(member) for member in members}

    def drain(self) -> None:
        self.own = replace(self.own, state="draining")
        self._dispatcher.draining = True

    def reports(self) -> list[Report]:
        reports = [self._own_report(), *map(self._report, self._all())]
        self._dispatcher.observe(reports)
        return reports

    async def measure(self) -> list[Report]:
        """Scrapes that overlap share one round of calls."""
        if not self._measuring or self._measuring.done():
            probes = [self._probes.submit(self._measure, peer) for peer in self._all()]
            self._measuring = asyncio.gather(*map(asyncio.wrap_future, probes))
        counters = {"resident_bytes": resident_bytes(), **self._dispatcher.counters}
        own = replace(self._own_report(), counters=counters)
        return [own, *await asyncio.shield(self._measuring)]

    async def open(self, request: Request, live: bool, session: str = "") -> Stream:
        return await self._dispatcher.open(request, live, session)

    async def call(self, role: str, method: str, *args: Any) -> Any:
        peer = max(self._of(role), key=lambda peer: peer.status.ready)
        deadline = time.monotonic() + CALL_SECONDS  # the wait for a thread counts too

        def call() -> Any:
            return peer.call(method, *args, timeout=deadline - time.monotonic())

        try:
            return await asyncio.wrap_future(self._callers[role].submit(call))
        except Unreachable as error:
            if isinstance(cause := getattr(error.__cause__, "cause", None), UserError):
                raise cause from None
            raise Unavailable(f"{error}. Check /cluster, then try again.") from None

    def _of(self, role: str) -> list[Peer]:
        return [peer for member, peer in self._peers.items() if member.role == role]

    def _all(self) -> list[Peer]:
        return [*self._peers.values(), *(self._hosts.peers() if self._hosts else ())]

    def _own_report(self) -> Report:
        error = self._hosts.coordinator.error if self._hosts else None
        status = replace(self.own, error=error, resident_bytes=resident_bytes())
        if self.log:
            status = replace(status, warnings=self.log.warnings, last_exit=self.log.exit.previous)
        return Report(Member(role="router"), status)

    def _report(self, peer: Peer) -> Report:
        if self._hosts and (refusal := self._hosts.coordinator.refusals.get(peer.member.app or "")):
            return Report(peer.member, replace(peer.status, state="failed", error=refusal))
        return Report(peer.member, peer.status)

    def _measure(self, peer: Peer) -> Report:
        try:
            counters = peer.call("counters", timeout=COUNTERS_SECONDS)
        except Unreachable:
            counters = {}
        return replace(self._report(peer), counters=counters)
