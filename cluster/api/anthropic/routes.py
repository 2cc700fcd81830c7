"""/v1/messages and /v1/messages/count_tokens."""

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
        def count(body: MessagesRequest) -> int:
            return len(endpoints.model.render(body.conversation(), any_length=True).tokens)

        tokens = await endpoints.process(request, MessagesRequest, count)
        return JSONResponse({"input_tokens": tokens})

    return routes
