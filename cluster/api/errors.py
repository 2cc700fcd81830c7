"""Each failure's HTTP status, and its shape in the API that was called."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from moeray.cluster.channels.stream import Unavailable
from moeray.cluster.fields import Json
from moeray.cluster.text.pictures import BadPicture
from moeray.workers.engine.messages import QueueFull
from moeray.workers.errors import UserError

_STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    BadPicture: (400, "invalid_image"),
    UserError: (400, None),
    ClientDisconnect: (499, None),
    QueueFull: (429, "rate_limit_exceeded"),
    Unavailable: (503, None),
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            unknown = "There is no such route. /openapi.json lists them."
            return cls(error.status_code, unknown if error.status_code == 404 else error.detail)
        for kind, (status, code) in _STATUSES.items():
            if isinstance(error, kind):
                return cls(status, str(error), param=getattr(error, "param", None), code=code)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")

    def for_openai(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{self._cue}{self}"}}

    @property
    def _cue(self) -> str:
        """The words at which Claude Code drops an image, or shortens its history, and goes on."""
        return "Could not process image. " if self.code == "invalid_image" else ""


class ContextExceeded(ApiError):
    """Agents recognise its code, and shorten their history."""

    def __init__(self, message: str, tokens: int | None = None, longest: int = 0) -> None:
        """`tokens` is None if the prompt's were too many to count."""
        super().__init__(400, message, code="context_length_exceeded")
        self._sizes = f": {tokens} tokens > {longest - 1} maximum" if tokens else ""

    @property
    def _cue(self) -> str:
        return f"prompt is too long{self._sizes}. "


EXPECTED: tuple[type[Exception], ...] = (ApiError, HTTPException, *_STATUSES)


def noted(cause: Exception, scope: Scope) -> ApiError:
    """As the client gets it. The request's log line will give it too."""
    error = ApiError.of(cause)
    if entry := scope.get("state", {}).get("log_entry"):
        entry.error = str(error)
    return error


def error_response(cause: Exception, scope: Scope) -> Response:
    error = noted(cause, scope)
    is_anthropic = "/v1/messages" in scope["path"] or b"anthropic-version" in dict(scope["headers"])
    body = error.for_anthropic() if is_anthropic else error.for_openai()
    headers = _HEADERS.get(error.status) or getattr(cause, "headers", None)
    return JSONResponse(body, error.status, headers)


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)
