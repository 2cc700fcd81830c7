"""An error as a response, in the shape of the API that was called."""

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from moeray.cluster.api.anthropic import errors as anthropic
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.openai import errors as openai

HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
}


def noted(cause: Exception, scope: Scope) -> ApiError:
    """As the client gets it. The request's log line will give it too."""
    error = ApiError.of(cause)
    if entry := scope.get("state", {}).get("log_entry"):
        entry.error = str(error)
    return error


def error_response(cause: Exception, scope: Scope) -> Response:
    error = noted(cause, scope)
    is_anthropic = "/v1/messages" in scope["path"] or b"anthropic-version" in dict(scope["headers"])
    body = (anthropic if is_anthropic else openai).error_body(error)
    headers = HEADERS.get(error.status) or getattr(cause, "headers", None)
    return JSONResponse(body, error.status, headers)
