"""Both ends of a connection prove that they hold the secret, without sending it."""

import contextlib
import hmac
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from moeray.kernels._native import HEADER_BYTES
from moeray.workers.experts.tcp import wire
from moeray.workers.experts.tcp.wire import Challenge, Header, Proof, Response, Welcome, WireError

NONCE_BYTES = 32
MAX_STRANGERS = 64

Answer = TypeVar("Answer", Proof, Welcome)


@dataclass(frozen=True)
class HostAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)


def prove(secret: bytes, role: bytes, challenge: bytes, response: bytes) -> bytes:
    """Naming the role keeps a peer from passing our own proof back to us."""
    return hmac.digest(secret, role + challenge + response, "sha256")


def introduce(peer: socket.socket, secret: bytes, kind: type[Answer]) -> Answer:
    """The client's part. The server answers with a message of this `kind`."""
    challenge = wire.decode(wire.receive(peer), Challenge)
    if challenge.version != wire.VERSION:
        raise WireError("it runs another version of moeray")
    nonces = challenge.nonce, secrets.token_bytes(NONCE_BYTES)
    peer.sendall(wire.encode(Response(nonces[1], prove(secret, b"client", *nonces))))
    welcome = wire.decode(wire.receive(peer), kind, Header)
    if not isinstance(welcome, kind):
        raise WireError("it has another secret")
    if not hmac.compare_digest(welcome.proof, prove(secret, b"server", *nonces)):
        raise WireError("it does not hold the secret")
    return welcome


class Gate:
    """Listens, and calls `admit` with each proven peer and our own proof for it.

    Until then a peer costs one socket, for a few seconds, and no thread.
    """

    def __init__(self, host: str, admit: Callable[[socket.socket, bytes], None]) -> None:
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.setblocking(False)
        self.address = HostAddress(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._admit = admit
        self._strangers: dict[socket.socket, tuple[bytes, float]] = {}  # nonce and deadline
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._closed = False
        self._thread = threading.Thread(target=self._listen, name="moeray-gate", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def _listen(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select(wire.SILENCE_SECONDS / wire.HEARTBEATS):
                with contextlib.suppress(OSError):  # one peer's trouble
                    if key.fileobj in self._strangers:
                        self._examine(key.fileobj)
                    else:
                        self._challenge()
            # The oldest make room, so that idle connections cannot lock the cluster out.
            for peer, (_, deadline) in list(self._strangers.items()):
                if len(self._strangers) > MAX_STRANGERS or time.monotonic() > deadline:
                    self._forget(peer)
                    peer.close()
        self._selector.close()
        for each in self._listener, *self._strangers:
            each.close()

    def _challenge(self) -> None:
        peer, _ = self._listener.accept()
        nonce = secrets.token_bytes(NONCE_BYTES)
        self._strangers[peer] = nonce, time.monotonic() + wire.SILENCE_SECONDS
        self._selector.register(peer, selectors.EVENT_READ)
        peer.setblocking(False)
        # It shows as readable only once the whole response is there.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, HEADER_BYTES)
        peer.sendall(wire.encode(Challenge(wire.VERSION, nonce)))

    def _examine(self, peer: socket.socket) -> None:
        nonce, secret = self._forget(peer), self.address.secret
        with peer:
            response = wire.decode(peer.recv(HEADER_BYTES), Response)
            nonces = nonce, response.nonce
            if not hmac.compare_digest(response.proof, prove(secret, b"client", *nonces)):
                return peer.sendall(wire.encode(Header(wire.REFUSAL)))
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            self._admit(peer, prove(secret, b"server", *nonces))

    def _forget(self, peer: socket.socket) -> bytes:
        self._selector.unregister(peer)
        return self._strangers.pop(peer)[0]
