"""All the routes, as one ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.backend import Backend
from moeray.cluster.api.errors import EXPECTED, error_response, handle_error
from moeray.cluster.api.generation.generator import Generator
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.http.access import Access
from moeray.cluster.api.http.bodies import time_out_uploads
from moeray.cluster.api.http.drain import Door
from moeray.cluster.api.http.paths import any_prefix
from moeray.cluster.api.http.request_log import log_requests
from moeray.cluster.api.metrics import Metrics
from moeray.cluster.api.model import ModelCard
from moeray.cluster.api.routes.apis import generating_routes, model_routes
from moeray.cluster.api.routes.cache import cache_routes
from moeray.cluster.api.routes.endpoints import Endpoints
from moeray.cluster.api.routes.openapi import gather_schemas
from moeray.cluster.api.routes.operations import operations_routes
from moeray.cluster.api.routes.page import add_page
from moeray.cluster.api.routes.tokens import token_routes


def create_app(
    card: ModelCard,
    backend: Backend,
    access: Access,
    seed: int | None = None,
    door: Door | None = None,
) -> FastAPI:
    metrics = Metrics(card.name)
    endpoints = Endpoints(Generator(ServedModel(card), backend, seed, metrics))
    # FastAPI's own pages about the API load their scripts from other hosts.
    app = FastAPI(title="moeray", version=version("moeray"), docs_url=None, redoc_url=None)
    app.include_router(generating_routes(endpoints))
    app.include_router(model_routes(endpoints.model))
    app.include_router(token_routes(endpoints))
    app.include_router(cache_routes(endpoints, backend))
    app.include_router(operations_routes(backend, metrics))
    add_page(app)
    gather_schemas(app)  # last: another route would undo it
    for kind in EXPECTED:
        app.add_exception_handler(kind, handle_error)
    app.add_exception_handler(Exception, _answer_unexpected)
    app.add_middleware(time_out_uploads)
    if door:
        app.add_middleware(door.guard)
    app.add_middleware(access.guard)
    app.add_middleware(any_prefix)
    app.add_middleware(log_requests)
    return app


async def _answer_unexpected(request: Request, error: Exception) -> Response:
    """Starlette logs the error, and sends this from outside the middleware that adds the id."""
    response = error_response(error, request.scope)
    response.raw_headers += request.state.log_entry.headers
    return response
