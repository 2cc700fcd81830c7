"""What a server that is about to stop still owes its clients."""

import fcntl
import termios

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.cluster.api.refusals import error_response
from moeray.cluster.channels.stream import SHUTTING_DOWN, Unavailable

WATCHED_PATHS = ("/health", "/cluster", "/metrics")  # these answer to the end


class Door:
    """Counts the requests in progress. Once closed, it admits no more."""

    def __init__(self) -> None:
        self.closed = False
        self.inside = 0

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] in WATCHED_PATHS:
                return await app(scope, receive, send)
            if self.closed:
                return await error_response(Unavailable(SHUTTING_DOWN), scope)(scope, receive, send)
            self.inside += 1
            try:
                await app(scope, receive, send)
            finally:
                self.inside -= 1

        return guarded


def has_unsent_bytes(server: uvicorn.Server) -> bool:
    """On the server's loop. The kernel's count too, since a container takes them with it."""
    nothing = bytes(4)
    return any(
        transport.get_write_buffer_size()
        or fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, nothing) != nothing
        for transport in (connection.transport for connection in server.server_state.connections)
        if transport.get_write_buffer_size() or not transport.is_closing()
    )
