"""Carries each request to its end, on whichever attention workers live."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from moeray.cluster.channels.link_client import LinkClient
from moeray.cluster.channels.stream import SHUTTING_DOWN, Stream, Unavailable
from moeray.cluster.routing.affinity import Affinity, Trace
from moeray.cluster.routing.journal import Journal
from moeray.cluster.status import LoadWatch, Report, by_name, can_serve
from moeray.workers.engine.messages import Event, QueueFull, Request
from moeray.workers.errors import UserError

RETRY_SECONDS = 0.2
WATCH_SECONDS = 1.0
MOST_WAITING = 256  # requests that have no worker
MOST_UNREAD = 512  # events, after which a request leaves the engine until its client catches up
MOST_LOSSES = 3  # with no progress in between, after which the request is taken to be the cause

log = logging.getLogger(__name__)

Opened = tuple[LinkClient, Stream]
Place = Callable[[Request], Awaitable[Opened | None]]


class Dispatcher:
    def __init__(self, reports: Callable[[], Sequence[Report]], recovery: float) -> None:
        self.counters: Counter[str] = Counter(resumed_requests=0)
        self.draining = False  # the workers are about to be stopped, and none will be replaced
        self._reports, self._recovery = reports, recovery
        self._affinity = Affinity()
        self._links: dict[str, LinkClient] = {}
        self._linking = asyncio.Lock()
        self._carried: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._waiting = 0
        self._has_loaded, self._loads = False, LoadWatch()
        self._watching: asyncio.Task[None] | None = None

    def observe(self, reports: Sequence[Report]) -> None:
        """The first load may end, and a worker die, before any request has come."""
        self._has_loaded = self._has_loaded or can_serve(reports)
        self._loads.look(by_name(reports))

    async def open(self, request: Request, live: bool, session: str) -> Stream:
        """Before the first load has ended a request is refused. Later it waits out a restart."""
        self.observe(reports := self._reports())
        if not self._has_loaded:
            raise _not_ready(reports)
        self._watching = self._watching or asyncio.create_task(self._watch())
        choice = len(self._attention()) > 1
        place = partial(
            self._place, live, self._affinity.trace(request, session) if choice else None
        )
        opened = await place(request)
        if not opened and self._waiting >= MOST_WAITING:
            raise QueueFull(f"{self._waiting} requests wait for a worker. Try again shortly.")
        stream = Stream(lambda: _cancel(task, opened), opened[1].worker if opened else "")
        task = asyncio.create_task(self._carry(Journal(request), place, opened, stream))
        self._carried.add(task)
        task.add_done_callback(self._carried.discard)
        return stream

    async def _carry(
        self, journal: Journal, place: Place, opened: Opened | None, out: Stream
    ) -> None:
        try:
            while True:
                link, stream = opened or await self._await_worker(journal.resumed(), place)
                out.worker, opened = stream.worker, None
                with contextlib.closing(stream):
                    last = await _forward(stream, journal, out)
                if last is None:
                    await _until_read(out)
                    continue
                if not last.resumable or (self.draining and link.stopped):
                    return out.put(journal.record(last))
                journal.losses += 1
                if journal.losses >= MOST_LOSSES:
                    raise Unavailable(
                        f"{MOST_LOSSES} attention workers in a row died on it. {last.error}"
                    )
                self.counters["resumed_requests"] += 1
        except Exception as error:
            out.put(_ending(journal.request.id, error))

    async def _await_worker(self, request: Request, place: Place) -> Opened:
        deadline = time.monotonic() + self._recovery
        self._waiting += 1
        try:
            while True:
                try:
                    if opened := await place(request):
                        return opened
                except QueueFull:  # a worker answers, so there will be room
                    deadline = time.monotonic() + self._recovery
                if self.draining:
                    raise Unavailable(SHUTTING_DOWN)
                self.observe(self._reports())
                if time.monotonic() >= max(deadline, self._loads.advanced_at + self._recovery):
                    raise Unavailable(
                        f"No attention worker has answered for {self._recovery:g} seconds. "
                        "See /health, then retry."
                    )
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._waiting -= 1

    async def _place(self, live: bool, trace: Trace | None, request: Request) -> Opened | None:
        """None if no worker answers."""
        links, full = await self._live_links(), None
        loads = {name: len(link.streams) for name, link in links.items()}
        ranked = self._affinity.rank(trace, loads) if trace else list(links)
        for name in ranked:
            if trace:
                self._affinity.note(trace, name)
            try:
                return links[name], await links[name].open(request, live)
            except QueueFull as error:
                full = error
            except Unavailable:
                pass  # it has died, and Ray has yet to say so
        if trace and ranked:  # it went nowhere, so its prefix is still where it was
            self._affinity.note(trace, ranked[0])
        if full:
            raise full
        return None

    async def _live_links(self) -> dict[str, LinkClient]:
        async with self._linking:
            ready = self._drop_stale_links()
            for name in ready.keys() - self._links.keys():
                with contextlib.suppress(Unavailable):
                    self._links[name] = await LinkClient.connect(ready[name].status.address)
            links = {n: link for n, link in sorted(self._links.items()) if not link.stopped}
            flowing = {
                n: link for n, link in links.items() if n in ready and not ready[n].status.stalled
            }
            return flowing or links

    def _drop_stale_links(self) -> dict[str, Report]:
        """A frozen worker, or one cut off, never closes its end. Returns the ready workers."""
        ready = {report.member.name: report for report in self._attention() if report.status.ready}
        for name, link in list(self._links.items()):
            if link.closed or name not in ready or link.address != ready[name].status.address:
                self._links.pop(name).abort()
        return ready

    def _attention(self) -> list[Report]:
        return [report for report in self._reports() if report.member.role == "attention"]

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            self._drop_stale_links()


async def _forward(stream: Stream, journal: Journal, out: Stream) -> Event | None:
    """All but the last event, which it returns. None if the reader has fallen behind."""
    while True:
        events, unread = await stream.take(), len(out.events)
        for event in events:
            if event.finish:
                return event
            out.put(journal.record(event))
        if unread >= MOST_UNREAD // (4 if events and events[-1].top_logprobs else 1):
            return None


async def _until_read(out: Stream) -> None:
    while out.events:
        await asyncio.sleep(RETRY_SECONDS)


def _cancel(task: asyncio.Task[None], opened: Opened | None) -> None:
    task.cancel()
    if opened:  # a task that has not begun would leave it open
        opened[1].close()


def _not_ready(reports: Sequence[Report]) -> Unavailable:
    late = [f"{r.member.name} is {r.status.state}" for r in reports if not r.status.ready]
    why = ", ".join(late) or "the expert hosts do not hold every expert yet"
    return Unavailable(f"The model is not ready: {why}. Try again shortly.")


def _ending(id: str, error: Exception) -> Event:
    if isinstance(error, Unavailable):
        return Event(id, finish="unavailable", error=str(error))
    if isinstance(error, UserError):
        return Event(id, finish="error", error=str(error), invalid=True)
    log.error("A request could not be carried", exc_info=error)
    return Event(id, finish="error", error=f"The router failed with {type(error).__name__}.")
