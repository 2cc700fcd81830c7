"""What every route that generates does alike."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.bodies import read_body
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.fields import GenerationRequest
from moeray.cluster.api.generation import Generation, Generator
from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.replies import EventReply, WholeReply
from moeray.cluster.api.writer import Writer

Body = TypeVar("Body", bound=GenerationRequest)
# Together, since subagents share their agent's session and have conversations of their own.
SESSION_HEADERS = (
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
    "session-id",
    "thread-id",
    "x-session-id",
    "x-session-affinity",
)


@dataclass(frozen=True)
class Endpoints:
    generator: Generator
    heartbeat: float

    @property
    def model(self) -> ServedModel:
        return self.generator.model

    def require_served(self, name: str | None) -> None:
        served = self.model.card.name
        if name and name != served:
            why = f"The model {name[:200]!r} is not served here. Ask for {served!r}."
            raise ApiError(404, why, param="model", code="model_not_found")

    async def read(self, request: Request, schema: type[Body]) -> Body:
        body = await read_body(request, schema, self.model.card.longest)
        self.require_served(body.model)
        return body

    async def generate(
        self,
        request: Request,
        schema: type[Body],
        writer_for: Callable[[Generation, Body, ServedModel], Writer],
    ) -> Response:
        body = await self.read(request, schema)
        orders, entry = await asyncio.to_thread(body.orders), request.state.log_entry
        entry.generation = await self.generator.start(orders, entry.id, _session(request, body))
        writer = writer_for(entry.generation, body, self.model)
        return EventReply(writer, self.heartbeat) if body.stream else WholeReply(writer)


def _session(request: Request, body: GenerationRequest) -> str:
    keys = filter(None, map(request.headers.get, SESSION_HEADERS))
    return "\n".join(keys) or body.prompt_cache_key
