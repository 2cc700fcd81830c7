"""A request's JSON as its fields, or what is wrong with it."""

import codecs
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from moeray.cluster.api.errors import ApiError

MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image"], "images"),
    **dict.fromkeys(["input_audio", "audio_url", "video_url"], "audio and video"),
    **dict.fromkeys(["file", "input_file", "document"], "files"),
}
# Inside a string these quotes would be escaped, so text that only mentions an image has no match.
_IMAGE = re.compile(rb'"(?:url|image_url|media_type)"\s*:\s*"(?:data:)?image\\?/')

Body = TypeVar("Body", bound=BaseModel)


def parsed(data: bytearray, schema: type[Body]) -> Body:
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        errors = sorted(error.errors(include_url=False), key=lambda e: e["type"].endswith("_type"))
    found = [_complaint(fields, details) for details in errors]
    # Of a union's members, the one that got furthest is the one that was meant.
    path, why = max(found, key=lambda complaint: len(complaint[0]))
    param = ".".join(map(str, path))[:200] or None
    raise ApiError(400, f"{param or 'The body'}: {why[:400]}.", param=param)


def _complaint(fields: Any, details: ErrorDetails) -> tuple[list[str | int], str]:
    """Follows the location through the body, which leaves out the names of unions' members."""
    path, node, steps = [], fields, list(details["loc"])
    missing = [steps.pop()] if details["type"] == "missing" else []
    for step in steps:
        if step in (range(len(node)) if isinstance(node, list) else _keys(node)):
            path.append(step)
            node = node[step]
        if "type" in _keys(node) and (media := MEDIA.get(str(node["type"]))):
            return [*path, "type"], f"Send only text: {media} are not supported yet"
    why = "Input should be an object" if details["type"] == "model_type" else details["msg"]
    return path + missing, why.removeprefix("Value error, ")


def _keys(node: Any) -> Any:
    return node if isinstance(node, dict) else ()


def too_long(data: bytearray, limit: int, context: int) -> ApiError:
    if _IMAGE.search(data):  # shortening the history would not help
        return ApiError(
            400, f"The request is over {limit} bytes, and images are not supported yet."
        )
    return ApiError(
        400,
        f"The request is over {limit} bytes, too long for the maximum context length of "
        f"{context} tokens. Shorten it, or raise --max-context.",
        code="context_length_exceeded",
    )
