"""The messages that open a connection. csrc/transport/wire.h has the protocol."""

import math
import socket
import struct
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

import msgpack

from moeray.kernels._native import HEADER_BYTES

VERSION = 2
REQUEST, REPLY, REFUSAL, HEARTBEAT = range(4)
SILENCE_SECONDS = 5.0  # after which a peer that owes bytes is taken to be frozen or cut off
HEARTBEATS = 5  # in that time

Message = TypeVar("Message")


class WireError(OSError):
    """The peer has gone, fallen silent or broken the protocol."""


@dataclass(frozen=True)
class Challenge:
    version: int
    nonce: bytes


@dataclass(frozen=True)
class Response:
    nonce: bytes
    proof: bytes


@dataclass(frozen=True)
class Proof:
    proof: bytes


@dataclass(frozen=True)
class Welcome:
    """An expert host's proof."""

    proof: bytes
    width: int
    active: int
    layer: int  # one that the host holds
    shares_cores: bool  # with its clients, which must then sleep while they wait


@dataclass(frozen=True)
class Header:
    """Of every message after the welcome."""

    kind: int
    sequence: int = 0
    layer: int = 0
    rows: int = 0
    apart: int = 0
    nanoseconds: int = 0
    reason: str = ""


def encode(message: Any) -> bytes:
    packed: bytes = msgpack.packb(astuple(message))
    return (bytes([len(packed)]) + packed).ljust(HEADER_BYTES, b"\0")


def decode(frame: bytes, *kinds: type[Message]) -> Message:
    """The types of its fields tell which kind it is."""
    try:
        values = list(msgpack.unpackb(frame[1 : 1 + frame[0]]))
    except (ValueError, TypeError, IndexError) as error:
        raise WireError("it sent an unreadable header") from error
    for kind in kinds:
        if list(map(type, values)) == list(kind.__annotations__.values()):
            return kind(*values)
    raise WireError("it sent an unexpected message")


def receive(peer: socket.socket, size: int = HEADER_BYTES) -> bytes:
    received = bytearray()
    while len(received) < size:
        if not (more := peer.recv(size - len(received))):
            raise WireError("the connection has closed")
        received += more
    return bytes(received)


def hand_over(peer: socket.socket, unread_seconds: float = 0) -> int:
    """The socket's descriptor, made ready for the native code, which then owns it."""
    peer.setblocking(True)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _timeval(SILENCE_SECONDS))
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _timeval(unread_seconds))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # An idle peer that was cut off is dropped after a minute.
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        peer.setsockopt(socket.IPPROTO_TCP, option, 6)
    return peer.detach()


def _timeval(seconds: float) -> bytes:
    fraction, whole = math.modf(seconds)
    return struct.pack("ll", int(whole), int(fraction * 1e6))
