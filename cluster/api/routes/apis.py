"""The routes of the APIs: those that generate, and the list of models."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.anthropic.writer import MessageWriter
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.generation.writer import Writer
from moeray.cluster.api.infill import InfillRequest, InfillWriter
from moeray.cluster.api.openai.chat_request import ChatRequest
from moeray.cluster.api.openai.chat_writer import ChatWriter
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.openai.text_writer import TextWriter
from moeray.cluster.api.requests.shared import GenerationRequest
from moeray.cluster.api.responses.request import ResponsesRequest
from moeray.cluster.api.responses.writer import ResponseWriter
from moeray.cluster.api.routes.endpoints import Endpoints
from moeray.cluster.api.routes.openapi import takes

# The path, its name in the OpenAPI document, what reads its body, and what writes its reply.
GENERATING = (
    ("/v1/chat/completions", "chat_completion", ChatRequest, ChatWriter),
    ("/v1/completions", "text_completion", CompletionRequest, TextWriter),
    ("/v1/responses", "response", ResponsesRequest, ResponseWriter),
    ("/v1/messages", "message", MessagesRequest, MessageWriter),
    ("/infill", "infill", InfillRequest, InfillWriter),
)


def generating_routes(endpoints: Endpoints) -> APIRouter:
    def handler(schema: type[GenerationRequest], writer: type[Writer]) -> Callable[..., Any]:
        async def generate(request: Request) -> Response:
            return await endpoints.generate(request, schema, writer)

        return generate

    routes = APIRouter()
    for path, name, schema, writer in GENERATING:
        routes.post(path, name=name, openapi_extra=takes(schema))(handler(schema, writer))
    return routes


def model_routes(served: ServedModel) -> APIRouter:
    routes, card = APIRouter(prefix="/v1"), served.card
    now = datetime.now(UTC).replace(microsecond=0)
    listings = {
        name: {
            "id": name,
            "object": "model",
            "created": int(now.timestamp()),
            "owned_by": "moeray",
            "max_model_len": card.context,
            "input_modalities": ["text", "image"] if card.vision else ["text"],
            # For Anthropic's client
            "type": "model",
            "display_name": name,
            "created_at": now.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": card.context,
        }
        for name in (card.name, *card.aliases)
    }

    @routes.get("/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": card.name, "last_id": [*listings][-1]}
        return JSONResponse({"object": "list", "data": [*listings.values()], **page})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        served.require_served(name)
        return JSONResponse(listings[name or card.name])

    return routes
