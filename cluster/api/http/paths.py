"""Which route a request means, whatever comes before it in its path."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

VERSIONED = ("chat", "completions", "messages", "models", "responses")
PAGE_FILES = "/page"
_PREFIX = re.compile(r"\A(/v1)+(?=/|\Z)")


def route_of(scope: Scope) -> str:
    """Its path without Serve's route prefix."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def is_page(route: str) -> bool:
    return route == "/" or route.startswith(f"{PAGE_FILES}/")


def any_prefix(app: ASGIApp) -> ASGIApp:
    """Clients disagree on whether a base URL ends in /v1, so a route answers with or without it."""

    async def rewritten(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = _PREFIX.sub("", route_of(scope)) or "/"
            versioned = path[1:].partition("/")[0] in VERSIONED
            scope["path"] = scope.get("root_path", "") + "/v1" * versioned + path
        await app(scope, receive, send)

    return rewritten
