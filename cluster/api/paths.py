"""Clients disagree on whether a base URL ends in /v1, so a route answers with or without it."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

VERSIONED = ("chat", "completions", "messages", "models", "responses")
_PREFIX = re.compile(r"\A(/v1)+(?=/|\Z)")


class AnyPrefix:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            root = scope.get("root_path", "")  # under Serve's proxy, the route prefix
            path = _PREFIX.sub("", scope["path"].removeprefix(root)) or "/"
            versioned = path[1:].partition("/")[0] in VERSIONED
            scope["path"] = root + "/v1" * versioned + path
        await self._app(scope, receive, send)
