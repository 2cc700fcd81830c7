"""The attention worker's end of the link."""

import contextlib
import dataclasses
import logging
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import msgpack

from moeray.cluster.channels.link import (
    PATIENCE_SECONDS,
    REFUSALS,
    LinkAddress,
    pack,
    unpack_request,
)
from moeray.workers.engine.messages import Event, Image, Request
from moeray.workers.engine.store.background import Background
from moeray.workers.errors import UserError
from moeray.workers.experts.tcp import wire
from moeray.workers.experts.tcp.handshake import Gate

COALESCE_SECONDS = 0.04  # the least time between sends, except for first and last tokens
MOST_HELD = 64  # tokens of a reply that nobody reads yet; a worker's death loses them
READ_BYTES = 4 << 20  # after each read the thread must win the interpreter's lock back
SLOW_AT_ONCE = 16  # requests with grammars or images that are being submitted, or wait to be

log = logging.getLogger(__name__)


class Submits(Protocol):
    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: str) -> None: ...


class LinkServer:
    """Give `emit` and `pixels` to the engine, then the engine to `start`."""

    def __init__(
        self, host: str, name: str = "attention", coalesce: float = COALESCE_SECONDS
    ) -> None:
        self._gate, self._slow = Gate(host, self._admit), Background("submit", SLOW_AT_ONCE)
        gate = self._gate.address
        self.address = LinkAddress(gate.host, gate.port, gate.secret, name)
        self._coalesce = coalesce
        self._outboxes: dict[str, _Outbox] = {}
        self._sent_at = 0.0

    def start(self, engine: Submits) -> None:
        self._engine = engine

    def close(self) -> None:
        """Take no further connection, and no further grammar or image."""
        self._gate.close()
        self._slow.close()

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

    def pixels(self, request_id: str, image: Image) -> Future[bytes]:
        """Ask the router for them. If no answer comes, the request is cancelled."""
        outbox = self._outboxes[request_id]
        answer = outbox.wanted[image.digest] = Future()
        outbox.connection.send("wanted", request_id, image.digest)
        return answer

    def _admit(self, peer: socket.socket, proof: bytes) -> None:
        peer.sendall(wire.encode(wire.Proof(proof)))
        threading.Thread(target=self._serve, args=(peer.dup(),), name="link", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        connection = _Connection(peer)
        try:
            with peer, contextlib.suppress(OSError):
                self._obey(connection)
        finally:
            for request_id, outbox in list(self._outboxes.items()):
                if outbox.connection is connection:
                    self._cancel(request_id)

    def _obey(self, connection: "_Connection") -> None:
        messages = msgpack.Unpacker(max_buffer_size=0)  # an image's limit is the model's
        while data := connection.read():
            messages.feed(data)
            for verb, body, *rest in messages:
                if verb == "cancel":
                    self._cancel(body)
                elif verb == "pixels":
                    self._receive(body, *rest)
                else:
                    self._take(unpack_request(body), _Outbox(connection, *rest))

    def _receive(self, request_id: str, digest: bytes, pixels: bytes) -> None:
        outbox = self._outboxes.get(request_id)
        if outbox and (answer := outbox.wanted.pop(digest, None)):
            answer.set_result(pixels)

    def _take(self, request: Request, outbox: "_Outbox") -> None:
        self._outboxes[request.id] = outbox
        # A grammar may take seconds to compile, and the tower's file to hash.
        if request.images or (request.guidance and request.guidance.grammar):
            self._slow.submit(partial(self._submit, request, outbox))
        else:
            self._submit(request, outbox)

    def _submit(self, request: Request, outbox: "_Outbox") -> None:
        try:
            if outbox.cancelled:
                raise UserError("The request was cancelled.")
            self._engine.submit(request)
        except Exception as error:
            del self._outboxes[request.id]
            kind = next((k for k, type in REFUSALS.items() if isinstance(error, type)))
            if kind == "failed":
                log.exception("A request could not be started")
            outbox.connection.send("refused", request.id, kind, str(error))
        else:
            outbox.connection.send("accepted", request.id)
            if outbox.cancelled:  # before the engine knew of it
                self._engine.cancel(request.id)

    def _cancel(self, request_id: str) -> None:
        if outbox := self._outboxes.get(request_id):
            outbox.cancelled = True
            self._engine.cancel(request_id)


@dataclass
class _Outbox:
    connection: "_Connection"
    live: bool  # whether anyone reads the tokens before the last
    cancelled: bool = False
    started: bool = False  # until the first token, nothing is held
    held: list[Event] = dataclasses.field(default_factory=list)
    wanted: dict[bytes, Future[bytes]] = dataclasses.field(default_factory=dict)  # by digest

    def empty_into(self, due: dict["_Connection", list[Event]]) -> None:
        due.setdefault(self.connection, []).extend(self.held)
        self.held = []


class _Connection:
    def __init__(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.settimeout(PATIENCE_SECONDS)
        self._peer = peer
        self._sending = threading.Lock()

    def read(self) -> bytes:
        while True:
            with contextlib.suppress(TimeoutError):
                return self._peer.recv(READ_BYTES)

    def send(self, *message: Any) -> None:
        """A failure ends the connection, and so its requests; it never reaches the engine."""
        try:
            with self._sending:
                self._peer.sendall(pack(message))
        except OSError:
            with contextlib.suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
