"""OpenAI's error shape."""

from typing import Any

from starlette.responses import JSONResponse, Response

from moeray.cluster.api.errors import ApiError

TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(cause: Exception) -> dict[str, Any]:
    error = ApiError.of(cause)
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error).encode(errors="replace").decode(),
            "type": TYPES.get(error.status, kind),
            "param": error.param,
            "code": error.code,
        }
    }


def error_response(cause: Exception) -> Response:
    status = ApiError.of(cause).status
    headers = {"retry-after": "2"} if status in (429, 503) else getattr(cause, "headers", None)
    return JSONResponse(error_body(cause), status, headers)
