"""What the HTTP API needs from the workers."""

from typing import Any, Protocol

from moeray.cluster.channels.stream import Stream
from moeray.cluster.status import Report
from moeray.workers.engine.messages import Request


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
