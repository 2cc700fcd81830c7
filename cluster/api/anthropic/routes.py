"""/v1/messages and /v1/messages/count_tokens."""

import asyncio

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.anthropic.writer import MessageWriter
from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.openapi import takes


def anthropic_routes(endpoints: Endpoints) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages")

    @routes.post("", openapi_extra=takes(MessagesRequest))
    async def message(request: Request) -> Response:
        return await endpoints.generate(request, MessagesRequest, MessageWriter)

    @routes.post("/count_tokens", openapi_extra=takes(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        body = await endpoints.read(request, MessagesRequest)
        render = endpoints.model.render
        prompt = await asyncio.to_thread(lambda: render(body.conversation(), any_length=True))
        return JSONResponse({"input_tokens": len(prompt.tokens)})

    return routes
