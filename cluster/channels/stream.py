"""A request's events on their way to the router, or the lack of a worker to make them."""

import asyncio
from collections import deque
from collections.abc import Callable

from moeray.workers.engine.messages import Event

SHUTTING_DOWN = "The server is shutting down."


class Unavailable(Exception):
    """The workers cannot take a request now. It may succeed later."""


class Stream:
    """One request's events, for one reader."""

    def __init__(self, cancel: Callable[[], None], worker: str) -> None:
        self.worker = worker
        self.events: deque[Event] = deque()
        self._cancel = cancel
        self._bell = asyncio.Event()

    def put(self, event: Event) -> None:
        self.events.append(event)
        self._bell.set()

    async def take(self) -> list[Event]:
        """All that have arrived since the last call, and at least one."""
        await self._bell.wait()
        self._bell.clear()
        return [self.events.popleft() for _ in range(len(self.events))]

    def ring(self, bell: asyncio.Event) -> None:
        """Set `bell` whenever events arrive, for a reader of several streams' `events`."""
        self._bell = bell
        if self.events:
            bell.set()

    def close(self) -> None:
        """Cancel the request, unless it has ended."""
        self._cancel()
