"""Who may use the server."""

import hmac
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.refusals import error_response
from moeray.cluster.settings import Settings

OPEN_PATH = "/health"  # probes hold no key


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: Settings) -> "Access":
        return cls(settings.api_key)

    def guard(self, app: ASGIApp) -> ASGIApp:
        return RequireApiKey(app, self.key) if self.key else app


class RequireApiKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == OPEN_PATH or self._admits(scope):
            return await self._app(scope, receive, send)
        why = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = error_response(ApiError(401, why, code="invalid_api_key"), scope)
        await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = [bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        return any(hmac.compare_digest(key.strip(), self._key) for key in offered)
