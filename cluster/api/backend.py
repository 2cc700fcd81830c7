"""What the HTTP API needs from the workers."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from moeray.cluster.status import Report
from moeray.workers.engine.messages import Event, Request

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


class Backend(Protocol):
    @property
    def placement_version(self) -> int: ...

    async def open(self, request: Request, live: bool, session: str = "") -> Stream:
        """Raises UserError, QueueFull or Unavailable.

        Unless `live`, the tokens after the first may come in large batches. Requests with one
        `session` belong to one conversation.
        """

    async def call(self, role: str, method: str, *args: Any) -> Any:
        """Run a method of any one worker that has the role. Raises UserError or Unavailable."""

    def reports(self) -> list[Report]:
        """The last known state of every worker, without counters."""

    async def measure(self) -> list[Report]:
        """The same, with the counters of those that answer promptly."""
