"""Responses that last as long as a generation, and cancel it when the client leaves."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import closing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moeray.cluster.api.disconnect import while_connected
from moeray.cluster.api.errors import EXPECTED, ApiError
from moeray.cluster.api.fields import Json
from moeray.cluster.api.writer import Writer, json_response

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class _Reply(Response):
    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._writer.generation), suppress(ClientDisconnect):
            await while_connected(receive, self._write(scope, receive, send))

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_Reply):
    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = await self._writer.generation.take_all()
        body = await asyncio.to_thread(self._writer.whole, pieces)  # logprobs can take seconds
        await json_response(body)(scope, receive, send)


class EventReply(_Reply):
    """An event for each token, but one write for each batch, and never a long silence."""

    def __init__(self, writer: Writer, heartbeat: float) -> None:
        super().__init__(writer)
        self._heartbeat = heartbeat

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, generation, loop = self._writer, self._writer.generation, asyncio.get_running_loop()

        async def emit(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await emit(self._framed(writer.begin()))
            due = loop.time() + self._heartbeat
            while not generation.done:
                pieces = await generation.take(until=due)
                data = self._framed(event for piece in pieces for event in writer.write(piece))
                if data or (loop.time() >= due and not generation.done):
                    await emit(data or self._framed(writer.heartbeat()))
                    due = loop.time() + self._heartbeat
            last = self._framed(writer.end())
        except Exception as error:  # the status has gone out already
            if not isinstance(error, EXPECTED):
                log.exception("A stream failed.")
            last = self._framed(writer.fail(ApiError.of(error)))
        await emit(last + writer.epilogue, more=False)

    def _framed(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self._writer.frame, events))
