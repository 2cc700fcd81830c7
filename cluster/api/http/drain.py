"""What a server that is about to stop still owes its clients."""

from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.cluster.api.errors import error_response
from moeray.cluster.api.http.paths import route_of
from moeray.cluster.channels.stream import SHUTTING_DOWN, Unavailable

WATCHED_PATHS = ("/health", "/cluster", "/metrics")  # these answer to the end


class Door:
    """Counts the requests in progress. Once closed, it admits no more."""

    def __init__(self) -> None:
        self.closed = False
        self.inside = 0

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or route_of(scope) in WATCHED_PATHS:
                return await app(scope, receive, send)
            if self.closed:
                return await error_response(Unavailable(SHUTTING_DOWN), scope)(scope, receive, send)
            self.inside += 1
            try:
                await app(scope, receive, send)
            finally:
                self.inside -= 1

        return guarded
