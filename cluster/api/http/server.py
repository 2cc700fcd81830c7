"""The HTTP server, and how long and how much it keeps for a client that does not do its part."""

import asyncio
import contextlib
import fcntl
import resource
import socket
import sys
import termios
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

KEEP_ALIVE_SECONDS = 90  # longer than clients keep an idle connection
HEADER_SECONDS = 30.0
HEADER_BYTES = 64 << 10
UNREAD_SECONDS = 600
UNSENT_BYTES = 32 << 10  # or the kernel would take megabytes before a stalled reader showed
MOST_WAITING = 1024  # connections without a whole request
MOST_UNREAD = 64  # connections, behind each of which events wait too
MOST_UNREAD_BYTES = 128 << 20
SWITCH_SECONDS = 0.0005  # beside a busy thread, the loop waits this long after each system call


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # httptools would keep a header of any size, and drop a body that offers an upgrade to h2c.
        protocol: Any = partial(_Connection, waiting=OrderedDict(), unread={})
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            h11_max_incomplete_event_size=HEADER_BYTES,
        )
        super().__init__(config)
        sys.setswitchinterval(SWITCH_SECONDS)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process's signals are Ray's."""
        yield

    @property
    def has_unsent_bytes(self) -> bool:
        """On the server's loop. The kernel's count too, since a container takes them with it."""
        nothing = bytes(4)
        return any(
            transport.get_write_buffer_size()
            or fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, nothing) != nothing
            for transport in (connection.transport for connection in self.server_state.connections)
            if transport.get_write_buffer_size() or not transport.is_closing()
        )


class _Connection(H11Protocol):
    """Past a limit the stalest connection gives way, so that no client can lock others out."""

    def __init__(
        self,
        waiting: OrderedDict["_Connection", None],
        unread: dict["_Connection", int],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._waiting, self._unread = waiting, unread  # all connections share these; stalest first
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        peer = transport.get_extra_info("socket")
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._note_progress()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_progress(heard=False)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread[self] = self.transport.get_write_buffer_size()
        while len(self._unread) > MOST_UNREAD or (
            len(self._unread) > 1 and sum(self._unread.values()) > MOST_UNREAD_BYTES
        ):
            next(iter(self._unread))._drop()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread.pop(self, None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop()

    def _unsupported_upgrade_warning(self) -> None:
        """Java offers h2c with every request, and goes on without it."""

    def _note_progress(self, heard: bool = True) -> None:
        answering = self.cycle is not None and not self.cycle.response_complete
        if answering:
            self._stop_timer()
        elif heard and not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self._drop)
        self._waiting.pop(self, None)
        if not self.transport.is_closing() and (
            not answering or self.conn.their_state is h11.SEND_BODY
        ):
            self._waiting[self] = None
            if len(self._waiting) > MOST_WAITING:
                next(iter(self._waiting))._drop()

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _drop(self) -> None:
        self._stop_timer()
        self._waiting.pop(self, None)
        self._unread.pop(self, None)
        self.transport.abort()
