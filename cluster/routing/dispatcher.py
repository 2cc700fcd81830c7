"""Carries each request to its end, on whichever attention workers live."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence

from moeray.cluster.api.backend import Stream, Unavailable
from moeray.cluster.link import LinkClient
from moeray.cluster.routing.affinity import Affinity
from moeray.cluster.routing.journal import Journal
from moeray.cluster.status import Report, can_serve
from moeray.workers.engine.messages import Event, Finish, QueueFull, Request
from moeray.workers.errors import UserError

RETRY_SECONDS = 0.2
WATCH_SECONDS = 1.0
MOST_WAITING = 256  # requests that have no worker
MOST_LOSSES = 3  # with no progress in between, after which the request is taken to be the cause

Opened = tuple[LinkClient, Stream]


class Dispatcher:
    def __init__(self, reports: Callable[[], Sequence[Report]], recovery: float) -> None:
        self.counters: Counter[str] = Counter(resumed_requests=0)
        self._reports, self._recovery = reports, recovery
        self._affinity = Affinity()
        self._links: dict[str, LinkClient] = {}
        self._linking = asyncio.Lock()
        self._carried: set[asyncio.Task[None]] = set()
        self._waiting = 0
        self._watching: asyncio.Task[None] | None = None  # from when the model has first served

    @property
    def open_requests(self) -> int:
        return len(self._carried)

    async def open(self, request: Request, live: bool, session: str) -> Stream:
        """Before the first load has ended a request is refused. Later it waits out a restart."""
        if not self._watching:
            _require_loaded(self._reports())
            self._watching = asyncio.create_task(self._watch())
        opened = await self._place(request, live, session)
        if not opened and self._waiting >= MOST_WAITING:
            raise QueueFull(f"{self._waiting} requests wait for a worker. Try again shortly.")
        stream = Stream(lambda: _cancel(task, opened), opened[1].worker if opened else "")
        task = asyncio.create_task(self._carry(Journal(request), live, session, opened, stream))
        self._carried.add(task)
        task.add_done_callback(self._carried.discard)
        return stream

    async def _carry(
        self, journal: Journal, live: bool, session: str, opened: Opened | None, out: Stream
    ) -> None:
        try:
            while True:
                link, stream = opened or await self._await_worker(journal.resumed(), live, session)
                out.worker, opened = stream.worker, None
                with contextlib.closing(stream):
                    if await _forward(link, stream, journal, out):
                        return
                if journal.losses >= MOST_LOSSES:
                    raise Unavailable(f"{MOST_LOSSES} attention workers in a row died on it.")
                self.counters["resumed_requests"] += 1
        except (Unavailable, UserError) as error:
            finish: Finish = "error" if isinstance(error, UserError) else "unavailable"
            out.put(Event(journal.request.id, finish=finish, error=str(error)))

    async def _await_worker(self, request: Request, live: bool, session: str) -> Opened:
        deadline = time.monotonic() + self._recovery
        self._waiting += 1
        try:
            while True:
                with contextlib.suppress(QueueFull):
                    if opened := await self._place(request, live, session):
                        return opened
                if time.monotonic() >= deadline:
                    raise Unavailable(
                        f"No attention worker has answered for {self._recovery:g} seconds. "
                        "See /health, then retry."
                    )
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._waiting -= 1

    async def _place(self, request: Request, live: bool, session: str) -> Opened | None:
        """None if no worker answers."""
        links, full = await self._live_links(), None
        loads = {name: len(link.streams) for name, link in links.items()}
        choice = len(links) > 1
        for name in self._affinity.rank(request, session, loads) if choice else links:
            if choice:
                self._affinity.note(request, session, name)
            try:
                return links[name], await links[name].open(request, live)
            except QueueFull as error:
                full = error
            except Unavailable:
                pass  # it has died, and Ray has yet to say so
        if full:
            raise full
        return None

    async def _live_links(self) -> dict[str, LinkClient]:
        async with self._linking:
            ready = self._drop_stale_links()
            for name in ready.keys() - self._links.keys():
                with contextlib.suppress(Unavailable):
                    self._links[name] = await LinkClient.connect(ready[name].status.address)
            links = dict(sorted(self._links.items()))
            flowing = {
                n: link for n, link in links.items() if n in ready and not ready[n].status.stalled
            }
            return flowing or links

    def _drop_stale_links(self) -> dict[str, Report]:
        """A frozen worker, or one cut off, never closes its end. Returns the ready workers."""
        attention = (report for report in self._reports() if report.seat.role == "attention")
        ready = {report.seat.name: report for report in attention if report.status.ready}
        for name, link in list(self._links.items()):
            if link.closed or name not in ready or link.address != ready[name].status.address:
                self._links.pop(name).abort()
        return ready

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            self._drop_stale_links()


async def _forward(link: LinkClient, stream: Stream, journal: Journal, out: Stream) -> bool:
    """False if the worker was lost before the request's end."""
    while True:
        for event in await stream.take():
            if event.finish == "unavailable" and link.closed:
                journal.losses += 1
                return False
            out.put(journal.record(event))
            if event.finish:
                return True


def _cancel(task: asyncio.Task[None], opened: Opened | None) -> None:
    task.cancel()
    if opened:  # a task that has not begun would leave it open
        opened[1].close()


def _require_loaded(reports: Sequence[Report]) -> None:
    if not can_serve(reports):
        late = [f"{r.seat.name} is {r.status.state}" for r in reports if not r.status.ready]
        why = ", ".join(late) or "the expert hosts do not hold every expert yet"
        raise Unavailable(f"The model is not ready: {why}. Try again shortly.")
