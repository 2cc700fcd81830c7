"""What every route that takes a JSON body does alike."""

from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.generator import Generator
from moeray.cluster.api.generation.writer import Writer
from moeray.cluster.api.http.bodies import Bodies
from moeray.cluster.api.http.disconnect import while_connected
from moeray.cluster.api.http.replies import EventReply, WholeReply
from moeray.cluster.api.images.parts import take_pictures
from moeray.cluster.api.requests.content import NoImages
from moeray.cluster.api.requests.shared import GenerationRequest
from moeray.cluster.api.requests.validation import Body, parsed, validated

T = TypeVar("T")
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


class Endpoints:
    def __init__(self, generator: Generator) -> None:
        self.generator, self.model = generator, generator.model
        self._bodies = Bodies(self.model.card.longest, bool(self.model.card.vision))

    async def process(self, request: Request, schema: type[Body], work: Callable[[Body], T]) -> T:
        """Do `work` on the request's body, off the event loop."""

        def on_body(data: bytearray) -> T:
            fields, card = parsed(data), self.model.card
            pictures = take_pictures(fields) if card.vision else []
            try:
                self._bodies.require_short(len(data) - sum(len(each.url) for each in pictures))
                body = validated(fields, schema, pictures)
                self.model.require_served(getattr(body, "model", None))
                return work(body)
            except NoImages as error:
                why = NO_LINKS if card.vision else f"Send only text. {card.why_no_vision}"
                raise ApiError(400, f"{error.param}: {why}", param=error.param) from None
            finally:
                for picture in pictures:  # the body outlives the room that `Bodies` gave it
                    picture.url = ""

        return await self._bodies.process(request, on_body)

    async def generate(
        self, request: Request, schema: type[GenerationRequest], writer_class: type[Writer]
    ) -> Response:
        entry = request.state.log_entry

        def plan(body: GenerationRequest) -> tuple[Generation, Response]:
            generation = self.generator.plan(body.orders(), entry.id, _session(request, body))
            writer = writer_class(generation, body, self.model)
            reply = EventReply(writer, body.return_progress) if body.stream else WholeReply(writer)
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
