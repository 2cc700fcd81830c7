"""A long response of known length, which ends when its client leaves or stops reading."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moeray.cluster.api.http.disconnect import while_connected
from moeray.cluster.channels.stream import Unavailable

PIECE_BYTES = 256 << 10
UNREAD_SECONDS = 30.0  # for each piece

log = logging.getLogger(__name__)


class Download(Response):
    """Its status waits for the first part, so that what fails until then is an ordinary error."""

    def __init__(self, parts: AsyncGenerator[bytes, None], length: int) -> None:
        headers = {"content-length": str(length)}
        super().__init__(headers=headers, media_type="application/octet-stream")
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._write(send))

    async def _write(self, send: Send) -> None:
        async with aclosing(self._parts):
            first = await anext(self._parts)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await _send_part(send, first)
                async for part in self._parts:
                    await _send_part(send, part)
            except (Unavailable, TimeoutError) as error:  # every client notices the missing length
                log.warning("A download broke off: %s", str(error) or "its client stopped reading.")
            else:
                await send({"type": "http.response.body"})


async def _send_part(send: Send, part: bytes) -> None:
    for start in range(0, len(part), PIECE_BYTES):
        piece = part[start : start + PIECE_BYTES]
        async with asyncio.timeout(UNREAD_SECONDS):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)  # a fast reader must not keep the loop to itself
