"""Responses that last as long as a generation, and cancel it when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moeray.cluster.api.generation import Generation

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class _Reply(Response):
    """Starlette notices a lost client only when it next writes, which a prefill may put off."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.create_task(self._write(scope, receive, send))
        watching = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            watching.cancel()
            self._generation.close()
        if writing.done():
            writing.result()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_Reply):
    def __init__(self, generation: Generation, finish: Callable[[], Awaitable[Response]]) -> None:
        super().__init__(generation)
        self._finish = finish

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._finish()
        await response(scope, receive, send)


class EventReply(_Reply):
    def __init__(self, generation: Generation, events: AsyncIterator[bytes]) -> None:
        super().__init__(generation)
        self._events = events

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        async for data in self._events:
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
