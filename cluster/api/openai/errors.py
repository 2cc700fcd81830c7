"""OpenAI's error shape."""

from moeray.cluster.api.errors import ApiError
from moeray.cluster.fields import Json

TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": TYPES.get(error.status, kind),
            "param": error.param,
            "code": error.code,
        }
    }
