"""Requests and tokens between the router and an attention worker.

A Ray call costs over a millisecond of CPU, which the kernels would lose, so these cross one TCP
connection. It opens with a secret handed out through Ray; then each side sends msgpack arrays:

    router:  ["submit", request, live]  ["cancel", id]
    worker:  ["accepted", id]  ["refused", id, kind, message]  ["events", [event, ...]]
"""

import asyncio
import contextlib
import dataclasses
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgpack

from moeray.cluster.api.backend import Stream, Unavailable
from moeray.workers.engine.messages import Event, Guidance, QueueFull, Request, Sampling
from moeray.workers.errors import UserError

SECRET_BYTES = 32
PATIENCE_SECONDS = 10  # for the secret, and for a router that has stopped reading
COALESCE_SECONDS = 0.04  # the least time between sends, except for first and last tokens
MOST_HELD = 64  # tokens of a reply that nobody reads yet; a worker's death loses them
REFUSALS: dict[str, type[Exception]] = {"invalid": UserError, "full": QueueFull}


@dataclass(frozen=True)
class LinkAddress:
    host: str
    port: int
    secret: bytes
    worker: str = "attention"  # its name, for the log


class Submits(Protocol):
    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: str) -> None: ...


class LinkServer:
    """The attention worker's end. Give `emit` to the engine, then the engine to `start`."""

    def __init__(
        self, host: str, name: str = "attention", coalesce: float = COALESCE_SECONDS
    ) -> None:
        self._listener = socket.create_server((host, 0))
        port = self._listener.getsockname()[1]
        self.address = LinkAddress(host, port, secrets.token_bytes(SECRET_BYTES), name)
        self._coalesce = coalesce
        self._outboxes: dict[str, _Outbox] = {}
        self._sent_at = 0.0

    def start(self, engine: Submits) -> None:
        threading.Thread(target=self._accept, args=(engine,), name="link", daemon=True).start()

    def emit(self, events: list[Event]) -> None:
        """On the engine's thread. Each send wakes the router and a client, on the same cores."""
        due: dict[_Connection, list[Event]] = {}
        for event in events:
            outbox = self._outboxes[event.request_id]
            outbox.held.append(event)
            if event.finish or not outbox.started:
                outbox.empty_into(due)
            outbox.started |= event.token is not None
            if event.finish:
                del self._outboxes[event.request_id]
        if (now := time.monotonic()) - self._sent_at >= self._coalesce:
            self._sent_at = now
            for outbox in list(self._outboxes.values()):
                if len(outbox.held) >= (1 if outbox.live else MOST_HELD):
                    outbox.empty_into(due)
        for connection, batch in due.items():
            connection.send("events", batch)

    def _accept(self, engine: Submits) -> None:
        while True:
            peer, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=(peer, engine), daemon=True).start()

    def _serve(self, peer: socket.socket, engine: Submits) -> None:
        connection = _Connection(peer)
        try:
            with peer, contextlib.suppress(OSError):
                if connection.presents(self.address.secret):
                    self._obey(connection, engine)
        finally:
            for request_id, outbox in list(self._outboxes.items()):
                if outbox.connection is connection:
                    engine.cancel(request_id)

    def _obey(self, connection: "_Connection", engine: Submits) -> None:
        messages = msgpack.Unpacker()
        while data := connection.read():
            messages.feed(data)
            for verb, body, *live in messages:
                if verb == "cancel":
                    engine.cancel(body)
                else:
                    self._submit(_unpack_request(body), _Outbox(connection, *live), engine)

    def _submit(self, request: Request, outbox: "_Outbox", engine: Submits) -> None:
        self._outboxes[request.id], connection = outbox, outbox.connection
        try:
            engine.submit(request)
        except (UserError, QueueFull) as error:
            del self._outboxes[request.id]
            kind = "full" if isinstance(error, QueueFull) else "invalid"
            connection.send("refused", request.id, kind, str(error))
        else:
            connection.send("accepted", request.id)


@dataclass
class _Outbox:
    connection: "_Connection"
    live: bool  # whether anyone reads the tokens before the last
    started: bool = False  # until the first token, nothing is held
    held: list[Event] = dataclasses.field(default_factory=list)

    def empty_into(self, due: dict["_Connection", list[Event]]) -> None:
        due.setdefault(self.connection, []).extend(self.held)
        self.held = []


class _Connection:
    def __init__(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.settimeout(PATIENCE_SECONDS)
        self._peer = peer
        self._sending = threading.Lock()

    def presents(self, secret: bytes) -> bool:
        given = b""
        while len(given) < len(secret) and (data := self._peer.recv(len(secret) - len(given))):
            given += data
        return hmac.compare_digest(given, secret)

    def read(self) -> bytes:
        while True:
            with contextlib.suppress(TimeoutError):
                return self._peer.recv(1 << 16)

    def send(self, *message: Any) -> None:
        """A failure ends the connection, and so its requests; it never reaches the engine."""
        try:
            with self._sending:
                self._peer.sendall(_pack(message))
        except OSError:
            with contextlib.suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)


class LinkClient(asyncio.Protocol):
    """The router's end."""

    def __init__(self, address: LinkAddress) -> None:
        self.address = address
        self.closed = False
        self.stopped = False  # the worker still answers, but its engine has stopped for good
        self.streams: dict[str, Stream] = {}
        self._verdicts: dict[str, asyncio.Future[None]] = {}
        self._messages = msgpack.Unpacker()

    @classmethod
    async def connect(cls, address: LinkAddress) -> "LinkClient":
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                where = address.host, address.port
                _, link = await loop.create_connection(lambda: cls(address), *where)
        except OSError as error:
            raise Unavailable("The attention worker is not answering. Try again.") from error
        return link

    async def open(self, request: Request, live: bool) -> Stream:
        if self.closed:
            raise Unavailable("The attention worker has stopped. Try again.")
        self._transport.write(_pack(("submit", request, live)))
        stream = Stream(lambda: self._cancel(request.id), self.address.worker)
        self.streams[request.id] = stream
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
        transport.write(self.address.secret)

    def data_received(self, data: bytes) -> None:
        self._messages.feed(data)
        for verb, body, *refusal in self._messages:
            if verb == "events":
                events = [Event(*fields) for fields in body]
                self.stopped |= events[-1].resumable
                self._deliver(events)
            else:
                self._settle(body, REFUSALS[refusal[0]](refusal[1]) if refusal else None)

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

    def _cancel(self, request_id: str) -> None:
        if self.streams.pop(request_id, None) and not self.closed:
            self._transport.write(_pack(("cancel", request_id)))


def _pack(message: Any) -> bytes:
    """A dataclass goes as the array of its fields."""
    return msgpack.packb(
        message, default=lambda item: [getattr(item, f.name) for f in dataclasses.fields(item)]
    )


def _unpack_request(fields: list[Any]) -> Request:
    request: Any = Request(*fields)  # whose own dataclasses are still arrays
    guidance = request.guidance and Guidance(*request.guidance)
    sampling: Any = Sampling(*request.sampling)
    sampling = dataclasses.replace(sampling, logit_bias=tuple(map(tuple, sampling.logit_bias)))
    return dataclasses.replace(request, sampling=sampling, guidance=guidance)
