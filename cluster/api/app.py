"""All the routes, as one ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.access import Access
from moeray.cluster.api.anthropic.routes import anthropic_routes
from moeray.cluster.api.backend import Backend
from moeray.cluster.api.bodies import Bodies, TimeOutUploads
from moeray.cluster.api.cache import cache_routes
from moeray.cluster.api.drain import Door
from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.errors import EXPECTED
from moeray.cluster.api.generator import Generator
from moeray.cluster.api.infill import infill_routes
from moeray.cluster.api.metrics import Metrics
from moeray.cluster.api.model import ModelCard, ServedModel
from moeray.cluster.api.openai.routes import openai_routes
from moeray.cluster.api.openapi import gather_schemas
from moeray.cluster.api.operations import operations_routes
from moeray.cluster.api.page import add_page
from moeray.cluster.api.paths import AnyPrefix
from moeray.cluster.api.refusals import error_response
from moeray.cluster.api.replies import HEARTBEAT_SECONDS
from moeray.cluster.api.request_log import LogRequests
from moeray.cluster.api.responses.routes import responses_routes
from moeray.cluster.api.tokens import token_routes


def create_app(
    card: ModelCard,
    backend: Backend,
    access: Access | None = None,
    seed: int | None = None,
    heartbeat: float = HEARTBEAT_SECONDS,
    door: Door | None = None,
) -> FastAPI:
    metrics = Metrics(card.name)
    generator = Generator(ServedModel(card), backend, seed, metrics)
    endpoints = Endpoints(generator, Bodies(card.longest, bool(card.vision)), heartbeat)
    # FastAPI's own pages about the API load their scripts from other hosts.
    app = FastAPI(title="moeray", version=version("moeray"), docs_url=None, redoc_url=None)
    for routes in (openai_routes, responses_routes, anthropic_routes, infill_routes, token_routes):
        app.include_router(routes(endpoints))
    app.include_router(cache_routes(endpoints, backend))
    app.include_router(operations_routes(backend, metrics))
    add_page(app)
    gather_schemas(app)  # last: another route would undo it
    for kind in EXPECTED:
        app.add_exception_handler(kind, _answer)
    app.add_exception_handler(Exception, _answer_unexpected)
    app.add_middleware(TimeOutUploads)
    if door:
        app.add_middleware(door.guard)
    app.add_middleware((access or Access()).guard)
    app.add_middleware(AnyPrefix)
    app.add_middleware(LogRequests)
    return app


async def _answer(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _answer_unexpected(request: Request, error: Exception) -> Response:
    """Starlette logs the error, and sends this from outside the middleware that adds the id."""
    response = error_response(error, request.scope)
    response.raw_headers += request.state.log_entry.headers
    return response
