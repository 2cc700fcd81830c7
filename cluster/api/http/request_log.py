"""One line for each request. Of what a client wrote, it holds the path and what an error quotes."""

import json
import logging
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.http.paths import route_of

ERROR_CHARACTERS = 300

log = logging.getLogger("moeray.requests")


def log_requests_to(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@dataclass
class LogEntry:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    status: int = 499  # the client left before any
    generation: Generation | None = None
    error: str = ""

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's client reads the first, and Anthropic's the second."""
        return [(name, self.id.encode()) for name in (b"x-request-id", b"request-id")]

    def __str__(self) -> str:
        fields = {"id": self.id} | (self._of(self.generation) if self.generation else {})
        fields["total"] = f"{time.monotonic() - self.started:.2f}s"
        if self.error:
            fields["error"] = json.dumps(self.error[:ERROR_CHARACTERS])
        return " ".join([str(self.status), *(f"{name}={value}" for name, value in fields.items())])

    def _of(self, generation: Generation) -> dict[str, str]:
        usage, tallies = generation.usage, [choice.tally for choice in generation.choices]
        fields = {
            "worker": ",".join(sorted({tally.worker for tally in tallies} - {""})),
            "prompt": str(usage.prompt),
            "cached": str(usage.cached),
            "output": str(usage.completion),
            "finish": ",".join(sorted({str(tally.finish) for tally in tallies})),
        }
        if generation.lost_tokens:
            fields["lost"] = str(generation.lost_tokens)
        if firsts := [tally.first_token_at for tally in tallies if tally.first_token_at]:
            fields["first_token"] = f"{min(firsts) - self.started:.2f}s"
        return fields


def log_requests(app: ASGIApp) -> ASGIApp:
    """Successful GETs and HEADs are left out, since monitors send them every few seconds."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        entry = scope.setdefault("state", {})["log_entry"] = LogEntry()

        async def note(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                message["headers"] = [*message["headers"], *entry.headers]
            await send(message)

        try:
            await app(scope, receive, note)
        except Exception:
            entry.status = 500
            raise
        finally:
            usual = entry.status in (200, 304) or (entry.status, route_of(scope)) == (
                503,
                "/health",
            )
            if not (usual and scope["method"] in ("GET", "HEAD")):
                log.info("%s %s %s", scope["method"], quote(scope["path"][:100]), entry)

    return logged
