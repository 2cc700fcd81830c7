"""What every route that generates does alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.bodies import Bodies
from moeray.cluster.api.content import NoImages
from moeray.cluster.api.disconnect import while_connected
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation import Generation
from moeray.cluster.api.generator import Generator
from moeray.cluster.api.images.parts import take_pictures
from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.replies import PROGRESS_SECONDS, EventReply, WholeReply
from moeray.cluster.api.requests import GenerationRequest
from moeray.cluster.api.validation import Body, parsed, validated
from moeray.cluster.api.writer import Writer

T = TypeVar("T")
Asked = TypeVar("Asked", bound=GenerationRequest)
# Together, since subagents share their agent's session and have conversations of their own.
SESSION_HEADERS = (
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
    "session-id",
    "thread-id",
    "x-session-id",
    "x-session-affinity",
)
NO_LINKS = (
    "Send this image itself, in base64, as in data:image/png;base64,iVBOR... The server fetches "
    "no URL, reads no path and stores no files."
)


@dataclass(frozen=True)
class Endpoints:
    generator: Generator
    bodies: Bodies
    heartbeat: float

    @property
    def model(self) -> ServedModel:
        return self.generator.model

    async def process(self, request: Request, schema: type[Body], work: Callable[[Body], T]) -> T:
        """Do `work` on the request's body, off the event loop."""

        def on_body(data: bytearray) -> T:
            fields, card = parsed(data), self.model.card
            pictures = take_pictures(fields) if card.vision else []
            try:
                self.bodies.require_short(len(data) - sum(len(each.url) for each in pictures))
                body = validated(fields, schema, pictures)
                self.model.require_served(getattr(body, "model", None))
                return work(body)
            except NoImages as error:
                why = NO_LINKS if card.vision else f"Send only text. {card.why_no_vision}"
                raise ApiError(400, f"{error.param}: {why}", param=error.param) from None
            finally:
                for picture in pictures:  # the body outlives the room that `Bodies` gave it
                    picture.url = ""

        return await self.bodies.process(request, on_body)

    async def generate(
        self,
        request: Request,
        schema: type[Asked],
        writer_for: Callable[[Generation, Asked, ServedModel], Writer],
    ) -> Response:
        entry = request.state.log_entry

        def plan(body: Asked) -> tuple[Generation, Response]:
            generation = self.generator.plan(body.orders(), entry.id, _session(request, body))
            writer = writer_for(generation, body, self.model)
            heartbeat = PROGRESS_SECONDS if body.return_progress else self.heartbeat
            reply = EventReply(writer, heartbeat) if body.stream else WholeReply(writer)
            return generation, reply

        generation, reply = await self.process(request, schema, plan)
        try:
            await while_connected(request.receive, generation.start())
        except BaseException:
            generation.close()
            raise
        entry.generation = generation
        return reply


def _session(request: Request, body: GenerationRequest) -> str:
    keys = filter(None, map(request.headers.get, SESSION_HEADERS))
    return "\n".join(keys) or body.prompt_cache_key
