"""What crosses the TCP connection between an attention worker and an expert host.

A message is a header of HEADER_BYTES (a byte that gives the length of a msgpack array, the array,
and padding), and then the little-endian arrays whose shapes the header implies:

    Request     ids int32 [tokens, active], weights float32 [tokens, active],
                hidden float32 [tokens, width]
    Reply       float32 [rows, width]: a sum per token or, if asked for `apart`, a row per pair

The array holds the message's name and its fields. A host answers in the order it was asked.
"""

import contextlib
import math
import socket
import struct
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray

VERSION = 1
HEADER_BYTES = 256
REASON_CHARACTERS = 200
MAX_TOKENS = 16384
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0  # after which a peer that owes bytes is taken to be frozen or cut off

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int32]


class WireError(OSError):
    """The peer has gone, fallen silent or broken the protocol."""


@dataclass
class Challenge:
    version: int
    nonce: bytes


@dataclass
class Response:
    nonce: bytes
    proof: bytes


@dataclass
class Welcome:
    proof: bytes
    width: int
    active: int
    layer: int  # one that the host holds


@dataclass
class Request:
    sequence: int
    layer: int
    tokens: int
    apart: bool


@dataclass
class Reply:
    sequence: int
    rows: int
    seconds: float  # from having read the request to having the answer


@dataclass
class Refusal:
    sequence: int
    reason: str


@dataclass
class Heartbeat:
    """The host is still at work."""


Header = TypeVar("Header")
_FIELD_TYPES: dict[type, list[type]] = {
    kind: list(kind.__annotations__.values())
    for kind in (Challenge, Response, Welcome, Request, Reply, Refusal, Heartbeat)
}


def pairs_by_expert(ids: Ids) -> NDArray[np.intp]:
    """The order of rows that come apart, as places in the flattened `ids`."""
    flat = ids.ravel()
    return flat.argsort(kind="stable")[np.count_nonzero(flat < 0) :]


def encode(header: object) -> bytes:
    packed: bytes = msgpack.packb([type(header).__name__, *vars(header).values()])
    return (bytes([len(packed)]) + packed).ljust(HEADER_BYTES, b"\0")


def decode(frame: bytes | bytearray, *kinds: type[Header]) -> Header:
    try:
        name, *values = msgpack.unpackb(frame[1 : 1 + frame[0]])
    except (ValueError, TypeError, IndexError) as error:
        raise WireError("it sent an unreadable header") from error
    for kind in kinds:
        if name == kind.__name__ and list(map(type, values)) == _FIELD_TYPES[kind]:
            return kind(*values)
    raise WireError("it sent an unexpected message")


def message(header: object, *arrays: NDArray[Any]) -> list[memoryview]:
    """The arrays must be contiguous. They are not copied."""
    return [memoryview(encode(header)), *(array.data.cast("B") for array in arrays if array.size)]


class Channel:
    """A connected socket. One thread may send while another receives."""

    def __init__(self, connected: socket.socket, send_seconds: float = 0) -> None:
        self._socket = connected
        self._frame = bytearray(HEADER_BYTES)
        # The kernel's timeouts, since Python's cost a poll before every call. Zero means none.
        connected.setblocking(True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _timeval(SILENCE_SECONDS))
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _timeval(send_seconds))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # An idle peer that was cut off is dropped after a minute.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            connected.setsockopt(socket.IPPROTO_TCP, option, 6)

    def offer(self, parts: list[memoryview]) -> list[memoryview]:
        """Send what needs no waiting, and return the rest."""
        try:
            return _after(self._socket.sendmsg(parts, (), socket.MSG_DONTWAIT), parts)
        except BlockingIOError:
            return parts

    def send(self, parts: list[memoryview]) -> None:
        while parts:
            parts = _after(self._socket.sendmsg(parts), parts)

    def header(self, *kinds: type[Header], idle: bool = False) -> Header:
        """If `idle`, the peer may take as long as it likes to begin."""
        self._fill(memoryview(self._frame), idle)
        return decode(self._frame, *kinds)

    def floats(self, *shape: int) -> Floats:
        array = np.empty(shape, np.float32)
        if array.size:
            self._fill(array.data.cast("B"))
        return array

    def hang_up(self) -> None:
        """Any thread may call this. Those that wait on the channel fail at once."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Any sooner, a thread could use the descriptor after it has gone to another file.
        self._socket.close()

    def _fill(self, rest: memoryview, idle: bool = False) -> None:
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except BlockingIOError:
                if idle:
                    continue
                raise WireError(f"it has been silent for {SILENCE_SECONDS:g} s") from None
            if not count:
                raise WireError("the connection has closed")
            rest, idle = rest[count:], False


def _after(sent: int, parts: list[memoryview]) -> list[memoryview]:
    for index, part in enumerate(parts):
        if sent < len(part):
            return [part[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []


def _timeval(seconds: float) -> bytes:
    fraction, whole = math.modf(seconds)
    return struct.pack("ll", int(whole), int(fraction * 1e6))
