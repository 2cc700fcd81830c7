"""/v1/chat/completions, /v1/completions and /v1/models."""

import time
from collections.abc import AsyncIterator

from fastapi import APIRouter
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.bodies import read_body
from moeray.cluster.api.errors import EXPECTED, ApiError
from moeray.cluster.api.generation import Generation, Generator, Tally
from moeray.cluster.api.openai.choices import ChatChoices, Choices, Json, TextChoices
from moeray.cluster.api.openai.errors import error_body
from moeray.cluster.api.openai.requests import BaseRequest, ChatRequest, CompletionRequest
from moeray.cluster.api.replies import EventReply, WholeReply


def openai_routes(generator: Generator) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    card = generator.model.card
    listing = {
        "id": card.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moeray",
        "max_model_len": card.context,
    }

    def require_served(name: str | None) -> None:
        if name and name != card.name:
            why = f"The model {name[:200]!r} is not served here. Ask for {card.name!r}."
            raise ApiError(404, why, param="model", code="model_not_found")

    async def complete(
        request: Request, schema: type[BaseRequest], kind: type[Choices]
    ) -> Response:
        body = await read_body(request, schema, card.longest)
        require_served(body.model)
        choices = kind(generator.model.tokenizer, body.return_tokens_as_token_ids)
        generation = await generator.start(body.order())
        head = {
            "id": f"{kind.id_prefix}-{generation.id}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": card.name,
        }
        if body.stream:
            with_usage = body.stream_options.include_usage
            return EventReply(generation, _events(generation, head, choices, with_usage))
        return WholeReply(generation, lambda: _whole(generation, head, choices))

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatRequest, ChatChoices)

    @routes.post("/completions")
    async def text(request: Request) -> Response:
        return await complete(request, CompletionRequest, TextChoices)

    @routes.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listing]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        require_served(name)
        return JSONResponse(listing)

    return routes


async def _whole(generation: Generation, head: Json, choices: Choices) -> Response:
    pieces = [piece async for batch in generation for piece in batch]
    body = head | {"choices": [choices.whole(pieces)], "usage": _usage(generation.tally)}
    return Response(to_json(body), media_type="application/json")


async def _events(
    generation: Generation, head: Json, choices: Choices, with_usage: bool
) -> AsyncIterator[bytes]:
    """An event for each token, but one write for each batch."""
    chunk = head | {"usage": None} if with_usage else head
    for choice in choices.opening():
        yield _event(chunk | {"choices": [choice]})
    try:
        async for pieces in generation:
            yield b"".join(
                _event(chunk | {"choices": [choices.chunk(piece)]})
                for piece in pieces
                if piece.text or piece.finish or piece.logprob is not None
            )
    except EXPECTED as error:  # the status has gone out already
        yield _event(error_body(error))
    else:
        if with_usage:
            yield _event(head | {"choices": [], "usage": _usage(generation.tally)})
    yield b"data: [DONE]\n\n"


def _event(body: Json) -> bytes:
    # Some clients split lines at U+2028 and U+0085 too.
    return b"data: %b\n\n" % to_json(body, ensure_ascii=True)


def _usage(tally: Tally) -> Json:
    return {
        "prompt_tokens": tally.prompt_tokens,
        "completion_tokens": tally.completion_tokens,
        "total_tokens": tally.prompt_tokens + tally.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
    }
