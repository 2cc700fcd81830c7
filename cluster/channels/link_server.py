"""The attention worker's end of the link."""

import contextlib
import dataclasses
import hmac
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any, Protocol

import msgpack

from moeray.cluster.channels.link import PATIENCE_SECONDS, LinkAddress, pack, unpack_request
from moeray.workers.engine.messages import Event, QueueFull, Request
from moeray.workers.errors import UserError

SECRET_BYTES = 32
COALESCE_SECONDS = 0.04  # the least time between sends, except for first and last tokens
MOST_HELD = 64  # tokens of a reply that nobody reads yet; a worker's death loses them


class Submits(Protocol):
    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: str) -> None: ...


class LinkServer:
    """Give `emit` to the engine, then the engine to `start`."""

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
                    self._submit(unpack_request(body), _Outbox(connection, *live), engine)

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
                self._peer.sendall(pack(message))
        except OSError:
            with contextlib.suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
