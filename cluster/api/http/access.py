"""Who may use the server."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from moeray.cluster.api.errors import ApiError, error_response, handle_error
from moeray.cluster.api.http.listener import is_loopback
from moeray.cluster.api.http.paths import is_page, route_of
from moeray.cluster.settings import Settings

OPEN_PATH = "/health"  # probes hold no key
LOCAL_NAMES = "localhost", "host.docker.internal"  # and those below them: nobody can register one
OTHER_SITES = "cross-site", "same-site"  # another port is the same site
# With no origin, these are a link, or a desktop app: a page that may read must send one.
HARMLESS_MODES = "navigate", "cors"
EXPOSED_HEADERS = "x-request-id", "request-id", "retry-after"
LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of the web pages that may call, or "*"
    needs_no_key: bool = False  # even beyond loopback
    on_loopback: bool = True

    @classmethod
    def of(cls, settings: Settings) -> "Access":
        on_loopback = is_loopback(settings.host)
        return cls(settings.api_key, settings.allow_origin, settings.no_api_key, on_loopback)

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
            await (error_response(refusal, scope) if refusal else app)(scope, receive, send)

        cors = CORSMiddleware(
            ServerErrorMiddleware(guarded, handle_error),  # or a page could not read a 500
            allow_origins=self.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=EXPOSED_HEADERS,
        )

        async def admit(scope: Scope, receive: Receive, send: Send) -> None:
            origin = scope["type"] == "http" and Headers(scope=scope).get("origin")
            await (cors if origin and self._lists(origin) else guarded)(scope, receive, send)

        return admit if self.origins else guarded

    def _lists(self, origin: str | None) -> bool:
        return "*" in self.origins or origin in self.origins

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if why := self._against_the_page(headers):
            return ApiError(403, why, code="origin_not_allowed")
        if not self.key:
            why = self._against_the_address(scope["server"][0], headers.get("host", "localhost"))
            return ApiError(403, why, code="host_not_allowed") if why else None
        route = route_of(scope)
        if route == OPEN_PATH or is_page(route) or _offers(self.key, headers):
            return None
        why = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return ApiError(401, why, code="invalid_api_key")

    def _against_the_page(self, headers: Headers) -> str | None:
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if self._lists(origin):
            return None
        if self.key and site == "same-origin":  # our own, behind a proxy that rewrites Host
            return None
        if origin is None:  # as for an image or a script
            embeds = site in OTHER_SITES and headers.get("sec-fetch-mode") not in HARMLESS_MODES
            return "Another site may not embed this server's replies." if embeds else None
        host = headers.get("host", "").lower()
        if origin.lower() in (f"http://{host}", f"https://{host}"):
            return None
        return (
            f"Web pages from {origin[:LONGEST_QUOTE]!r} may not use this server. To admit an app "
            "of yours, start the server with --allow-origin and the app's origin."
        )

    def _against_the_address(self, reached: str, host: str) -> str | None:
        """Without a key. Serve's proxy may listen where the settings do not say."""
        if not (is_loopback(reached) or self.needs_no_key):
            return (
                "This server has no API key, so it answers only on loopback. Give it a key, or "
                "--no-api-key if it is meant to be open."
            )
        name = _name_in(host)
        if not (self.on_loopback and is_loopback(reached)) or _is_local(name):
            return None
        if any(o == "*" or _name_in(o.partition("://")[2]) == name for o in self.origins):
            return None
        return (
            f"This server has no API key, so it does not answer to the name "
            f"{name[:LONGEST_QUOTE]!r}. Behind a proxy or a tunnel, start it with --api-key, or "
            "admit that name with --allow-origin https://NAME."
        )


def _name_in(host: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)


def _is_local(name: str) -> bool:
    """Whoever owns a name can point it at loopback, and so be its own origin. Nobody owns these."""
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return any(f".{name}".endswith(f".{local}") for local in LOCAL_NAMES)
    return True


def _offers(key: str, headers: Headers) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in offered)
