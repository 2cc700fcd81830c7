"""/v1/chat/completions, /v1/completions and /v1/models."""

from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.openai.chat_request import ChatRequest
from moeray.cluster.api.openai.chat_writer import ChatWriter
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.openai.text_writer import TextWriter
from moeray.cluster.api.openapi import takes


def openai_routes(endpoints: Endpoints) -> APIRouter:
    routes, card = APIRouter(prefix="/v1"), endpoints.model.card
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

    @routes.post("/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completion(request: Request) -> Response:
        return await endpoints.generate(request, ChatRequest, ChatWriter)

    @routes.post("/completions", openapi_extra=takes(CompletionRequest))
    async def text_completion(request: Request) -> Response:
        return await endpoints.generate(request, CompletionRequest, TextWriter)

    @routes.get("/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": card.name, "last_id": [*listings][-1]}
        return JSONResponse({"object": "list", "data": [*listings.values()], **page})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        endpoints.model.require_served(name)
        return JSONResponse(listings[name or card.name])

    return routes
