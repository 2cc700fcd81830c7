"""Responses that last as long as a generation, and cancel it when the client leaves."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moeray.cluster.api.errors import EXPECTED, noted
from moeray.cluster.api.generation.encoding import CHUNK_BYTES, chunks, encode
from moeray.cluster.api.generation.writer import Writer, framed
from moeray.cluster.api.http.disconnect import while_connected
from moeray.cluster.fields import Json

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
PROGRESS_SECONDS = 0.25  # instead, for a client that draws the prefill's progress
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
            await while_connected(receive, self._write(scope, send))

    async def _write(self, scope: Scope, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_Reply):
    async def _write(self, scope: Scope, send: Send) -> None:
        parts = chunks(encode(self._writer.whole(await self._writer.generation.take_all())))
        first, headers = next(parts), [(b"content-type", b"application/json")]
        if len(first) < CHUNK_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(send, chain([first], parts))
        await send({"type": "http.response.body"})


class EventReply(_Reply):
    """An event for each token, but one write for each batch, and never a long silence."""

    def __init__(self, writer: Writer, draws_progress: bool) -> None:
        super().__init__(writer)
        self._heartbeat = PROGRESS_SECONDS if draws_progress else HEARTBEAT_SECONDS

    async def _write(self, scope: Scope, send: Send) -> None:
        writer, generation, loop = self._writer, self._writer.generation, asyncio.get_running_loop()

        async def emit(events: Iterable[Json]) -> bool:
            return await _send_body(send, chunks(chain.from_iterable(map(framed, events))))

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await emit(writer.begin())
            due = loop.time() + self._heartbeat
            while not generation.done:
                pieces = await generation.take(until=due)
                spoke = await emit(event for piece in pieces for event in writer.write(piece))
                if not spoke and loop.time() >= due and not generation.done:
                    spoke = await emit(writer.heartbeat())
                if spoke:
                    due = loop.time() + self._heartbeat
            await emit(writer.end())
        except Exception as error:  # the status has gone out already
            if not isinstance(error, EXPECTED):
                log.exception("A stream failed.")
            await emit([writer.fail(noted(error, scope))])
        await send({"type": "http.response.body", "body": writer.epilogue})


async def _send_body(send: Send, parts: Iterable[bytes]) -> bool:
    """Says whether there was any. A slow client holds it up, and other requests get their turns."""
    sent = False
    for part in filter(None, parts):
        await send({"type": "http.response.body", "body": part, "more_body": True})
        sent = True
        if len(part) >= CHUNK_BYTES:
            await asyncio.sleep(0)
    return sent
