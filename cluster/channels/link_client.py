"""The router's end of the link."""

import asyncio
import socket
from collections.abc import Sequence
from typing import Any

import msgpack

from moeray.cluster.channels.link import (
    PATIENCE_SECONDS,
    REFUSALS,
    LinkAddress,
    pack,
    without_pixels,
)
from moeray.cluster.channels.stream import Stream, Unavailable
from moeray.workers.engine.messages import Event, Request
from moeray.workers.experts.tcp.handshake import introduce
from moeray.workers.experts.tcp.wire import Proof


class LinkClient(asyncio.Protocol):
    def __init__(self, address: LinkAddress) -> None:
        self.address = address
        self.closed = False
        self.stopped = False  # the worker still answers, but its engine has stopped for good
        self.streams: dict[str, Stream] = {}
        self._verdicts: dict[str, asyncio.Future[None]] = {}
        self._pixels: dict[str, dict[bytes, bytes]] = {}  # of each stream's images, by digest
        self._messages = msgpack.Unpacker()

    @classmethod
    async def connect(cls, address: LinkAddress) -> "LinkClient":
        try:
            peer = await asyncio.to_thread(_introduced, address)
            loop = asyncio.get_running_loop()
            _, link = await loop.create_connection(lambda: cls(address), sock=peer)
        except OSError as error:
            raise Unavailable("The attention worker is not answering. Try again.") from error
        return link

    async def open(self, request: Request, live: bool) -> Stream:
        if self.closed:
            raise Unavailable("The attention worker has stopped. Try again.")
        self._transport.write(pack(("submit", without_pixels(request), live)))
        stream = Stream(lambda: self._cancel(request.id), self.address.worker)
        self.streams[request.id] = stream
        self._pixels[request.id] = {image.digest: image.pixels for image in request.images}
        verdict = self._verdicts[request.id] = asyncio.get_running_loop().create_future()
        try:
            await verdict
        except BaseException:
            stream.close()
            raise
        finally:
            del self._verdicts[request.id]
        return stream

    def abort(self) -> None:
        """Give up on the worker. Its requests end as if it had died."""
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._messages.feed(data)
        for verb, body, *rest in self._messages:
            if verb == "events":
                events = [Event(*fields) for fields in body]
                self.stopped |= events[-1].resumable
                self._deliver(events)
            elif verb != "wanted":
                self._settle(body, REFUSALS[rest[0]](rest[1]) if rest else None)
            elif pixels := self._pixels.get(body):  # or else a cancel is on its way
                self._transport.write(pack(("pixels", body, rest[0], pixels[rest[0]])))

    def connection_lost(self, _: Exception | None) -> None:
        self.closed = True
        why = "The attention worker stopped during this request. Try again once it has restarted."
        for request_id in self._verdicts:
            self._settle(request_id, Unavailable(why))
        self._deliver(
            [Event(id, finish="unavailable", error=why, resumable=True) for id in self.streams]
        )

    def _settle(self, request_id: str, error: Exception | None) -> None:
        verdict = self._verdicts.get(request_id)
        if verdict is None or verdict.done():
            return
        if error:
            verdict.set_exception(error)
        else:
            verdict.set_result(None)

    def _deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            if stream := self.streams.get(event.request_id):
                stream.put(event)
                if event.finish:
                    del self.streams[event.request_id]
                    self._pixels.pop(event.request_id, None)

    def _cancel(self, request_id: str) -> None:
        self._pixels.pop(request_id, None)
        if self.streams.pop(request_id, None) and not self.closed:
            self._transport.write(pack(("cancel", request_id)))


def _introduced(address: LinkAddress) -> socket.socket:
    with socket.create_connection((address.host, address.port), PATIENCE_SECONDS) as peer:
        introduce(peer, address.secret, Proof)
        return peer.dup()
