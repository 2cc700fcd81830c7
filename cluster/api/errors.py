"""Each failure's HTTP status, whichever API then gives it a shape."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moeray.cluster.api.choice import GenerationFailed
from moeray.cluster.api.model import ContextExceeded, NotServed
from moeray.cluster.channels.stream import Unavailable
from moeray.cluster.text.pictures import BadPicture
from moeray.workers.engine.messages import QueueFull
from moeray.workers.errors import UserError

_STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    ContextExceeded: (400, "context_length_exceeded"),
    BadPicture: (400, "invalid_image"),
    NotServed: (404, "model_not_found"),
    UserError: (400, None),
    ClientDisconnect: (499, None),
    QueueFull: (429, "rate_limit_exceeded"),
    GenerationFailed: (500, None),
    Unavailable: (503, None),
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        sizes: tuple[int, int] | None = None,  # as in `ContextExceeded`
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.param, self.code, self.sizes = status, param, code, sizes

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            unknown = "There is no such route. /openapi.json lists them."
            return cls(error.status_code, unknown if error.status_code == 404 else error.detail)
        for kind, (status, code) in _STATUSES.items():
            if isinstance(error, kind):
                param, sizes = getattr(error, "param", None), getattr(error, "sizes", None)
                return cls(status, str(error), param=param, code=code, sizes=sizes)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")


EXPECTED: tuple[type[Exception], ...] = (ApiError, HTTPException, *_STATUSES)
