"""Requests' bodies, from their first byte until they are tokens: how large, how slow, how many."""

import asyncio
import re
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moeray.cluster.api.errors import ApiError, ContextExceeded
from moeray.cluster.api.http.disconnect import while_connected
from moeray.cluster.api.model import text_bytes
from moeray.cluster.offload import checkpoint, offload
from moeray.workers.engine.messages import QueueFull

MEDIA_BYTES = 32 << 20  # of the pictures and files in a history, besides its text
# With a tower there is more, such that screenshots fill the context before they fill the body.
IMAGE_BYTES_PER_TOKEN = 1024
IMAGE_BYTES = 64 << 20, 256 << 20  # the least and the most
HELD_BYTES = 64 << 20  # of all bodies together, unless that is under HELD_BODIES of the largest
HELD_BODIES = 4
SILENT_SECONDS = 30.0
SECONDS_PER_BYTE = 1e-6  # more than a body takes to become tokens, so that few are under way

_MEDIA = re.compile(rb'(?:;base64,|"(?:data|file_data|result)"\s*:\s*")[A-Za-z0-9_+/=\\-]{1024,}')

T = TypeVar("T")


class Bodies:
    """When they take too much memory, the largest gives way: small requests always get in."""

    def __init__(self, context: int, takes_images: bool) -> None:
        self._context = context
        self._limit = text_bytes(context)
        least, most = IMAGE_BYTES
        images = min(max(IMAGE_BYTES_PER_TOKEN * context, least), most)
        self._media = images if takes_images else MEDIA_BYTES
        self._room = max(HELD_BYTES, HELD_BODIES * self._limit) + self._media
        self._held: dict[asyncio.Timeout, int] = {}  # a request's own way to be ended; its bytes

    def require_short(self, size: int) -> None:
        """`size` is without the pictures: other base64 may be read as text, so it gets no more."""
        if size > self._limit + MEDIA_BYTES:
            raise self._too_long(self._limit + MEDIA_BYTES)

    async def process(self, request: Request, work: Callable[[bytearray], T]) -> T:
        """Read the body, and do `work` on it off the loop, for as long as the client stays."""
        data, limit = bytearray(), self._limit
        try:
            async with asyncio.timeout(None) as holder:
                self._held[holder] = 0
                async for part in request.stream():
                    data += part
                    if limit == self._limit < len(data) and _MEDIA.search(data):
                        limit += self._media
                    if len(data) > limit:
                        raise self._too_long(limit)
                    self._count(holder, len(part))
                offloaded = offload(self._work, work, data, expected=len(data) * SECONDS_PER_BYTE)
                return await while_connected(request.receive, offloaded)
        except TimeoutError:
            raise QueueFull("Too many large requests are arriving. Try again shortly.") from None
        finally:
            self._room += self._held.pop(holder, 0)
            del data  # an error's traceback would keep it until the next collection

    def _work(self, work: Callable[[bytearray], T], data: bytearray) -> T:
        text = len(data)
        for found in _MEDIA.finditer(data) if text > self._limit else ():
            checkpoint()
            text -= found.end() - found.start()
        if text > self._limit:
            raise self._too_long(self._limit)
        return work(data)

    def _too_long(self, limit: int) -> ApiError:
        why = (
            f"too long for the maximum context length of {self._context} tokens. Shorten it, or "
            "raise --max-context."
            if limit == self._limit
            else "the limit with its images and files. Leave out older ones, or scale them down."
        )
        return ContextExceeded(f"The request is over {limit} bytes, {why}")

    def _count(self, holder: asyncio.Timeout, more: int) -> None:
        if holder in self._held:
            self._held[holder] += more
            self._room -= more
        while self._room < 0:
            largest = max(self._held, key=self._held.__getitem__)
            self._room += self._held.pop(largest)
            largest.reschedule(0)


def time_out_uploads(app: ASGIApp) -> ASGIApp:
    """A body may be slow, but not silent."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        uploading = scope["type"] == "http"

        async def timed() -> Message:
            nonlocal uploading
            try:
                async with asyncio.timeout(SILENT_SECONDS if uploading else None):
                    message = await receive()
            except TimeoutError:
                why = f"No more of the body has come for {SILENT_SECONDS:g} seconds."
                raise ApiError(408, why) from None
            uploading = message.get("more_body", False)
            return message

        await app(scope, timed, send)

    return watched
