"""All the routes, as one ASGI application."""

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.api_key import RequireApiKey
from moeray.cluster.api.backend import Backend
from moeray.cluster.api.errors import EXPECTED
from moeray.cluster.api.generation import Generator
from moeray.cluster.api.metrics import Metrics
from moeray.cluster.api.model import ModelCard, ServedModel
from moeray.cluster.api.openai.errors import error_response
from moeray.cluster.api.openai.routes import openai_routes
from moeray.cluster.api.operations import operations_routes


def create_app(
    card: ModelCard, backend: Backend, api_key: str | None = None, seed: int | None = None
) -> FastAPI:
    metrics = Metrics(card.name)
    generator = Generator(ServedModel(card), backend, seed, metrics.record)
    app = FastAPI(openapi_url=None)
    app.include_router(openai_routes(generator))
    app.include_router(operations_routes(backend, metrics))
    for kind in (*EXPECTED, Exception):  # Starlette also logs the last
        app.add_exception_handler(kind, _answer)
    if api_key:
        app.add_middleware(RequireApiKey, key=api_key)
    return app


async def _answer(_: Request, error: Exception) -> Response:
    return error_response(error)
