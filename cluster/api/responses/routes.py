"""/v1/responses."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.openapi import takes
from moeray.cluster.api.responses.request import ResponsesRequest
from moeray.cluster.api.responses.writer import ResponseWriter


def responses_routes(endpoints: Endpoints) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/responses", openapi_extra=takes(ResponsesRequest))
    async def response(request: Request) -> Response:
        return await endpoints.generate(request, ResponsesRequest, ResponseWriter)

    return routes
