"""Anthropic's error shape."""

from moeray.cluster.api.errors import ApiError
from moeray.cluster.fields import Json

TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # Claude Code looks for these words, and compacts
        sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
        message = f"prompt is too long{sizes}. {message}"
    elif error.code == "invalid_image":  # at these it drops the image, and goes on
        message = f"Could not process image. {message}"
    kind = TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
