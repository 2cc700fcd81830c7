"""The router's view of the workers: the `Backend` behind the HTTP API."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from moeray.cluster.api.backend import Stream, Unavailable
from moeray.cluster.direct import Peer, Unreachable
from moeray.cluster.link import LinkClient
from moeray.cluster.placement import Placement, Seat
from moeray.cluster.status import Report, Status, can_serve
from moeray.workers.engine.messages import Request
from moeray.workers.errors import UserError

COUNTERS_SECONDS = 0.8  # a worker slower than this is left out of one scrape
CALL_SECONDS = 60


class Fleet:
    def __init__(self, own_status: Status, own_counters: Callable[[], dict[str, float]]) -> None:
        self.placement_version = 0
        self._own_status = own_status
        self._own_counters = own_counters
        self._own_seat = Seat(role="router")
        self._peers: dict[Seat, Peer] = {}
        self._links: dict[Seat, LinkClient] = {}
        self._choosing = asyncio.Lock()

    def follow(self, placement: Placement) -> None:
        self.placement_version = placement.version
        self._own_seat = placement.seat("router")
        seats = [seat for seat in placement.seats if seat.role != "router"]
        self._peers = {seat: self._peers.get(seat) or Peer(seat) for seat in seats}

    def reports(self) -> list[Report]:
        own = Report(self._own_seat, self._own_status)
        return [own, *(Report(seat, peer.status) for seat, peer in self._peers.items())]

    async def measure(self) -> list[Report]:
        asked = [asyncio.to_thread(_measure, peer) for peer in self._peers.values()]
        own = Report(self._own_seat, self._own_status, self._own_counters())
        return [own, *await asyncio.gather(*asked)]

    async def open(self, request: Request, live: bool) -> Stream:
        async with self._choosing:
            link = await self._choose()
        return await link.open(request, live)

    async def call(self, role: str, method: str, *args: Any) -> Any:
        peers = (peer for seat, peer in self._peers.items() if seat.role == role)
        peer = max(peers, key=lambda peer: peer.status.ready)
        try:
            return await asyncio.to_thread(peer.call, method, *args, timeout=CALL_SECONDS)
        except Unreachable as error:
            if isinstance(cause := getattr(error.__cause__, "cause", None), UserError):
                raise cause from None
            raise Unavailable(f"{error}. Check /cluster, then try again.") from None

    async def _choose(self) -> LinkClient:
        """The attention worker with the fewest open requests."""
        reports = self.reports()
        if not can_serve(reports):
            late = [f"{r.seat.name} is {r.status.state}" for r in reports if not r.status.ready]
            raise Unavailable(f"The model is not ready: {', '.join(late)}. Try again shortly.")
        links = []
        for report in reports:
            if report.seat.role == "attention" and report.status.ready:
                with contextlib.suppress(Unavailable):  # it has died, and Ray has yet to say so
                    links.append(await self._link(report))
        if not links:
            raise Unavailable("No attention worker is answering. Try again shortly.")
        return min(links, key=lambda link: len(link.streams))

    async def _link(self, report: Report) -> LinkClient:
        link = self._links.get(report.seat)
        if link is None or link.closed or link.address != report.status.address:
            link = self._links[report.seat] = await LinkClient.connect(report.status.address)
        return link


def _measure(peer: Peer) -> Report:
    try:
        counters = peer.call("counters", timeout=COUNTERS_SECONDS)
    except Unreachable:
        counters = {}
    return Report(peer.seat, peer.status, counters)
