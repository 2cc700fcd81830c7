"""Reading a request's JSON, within a limit, and saying what is wrong with it."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from moeray.cluster.api.errors import ApiError

SPARE_BYTES = 1 << 20
BYTES_PER_TOKEN = 32  # several times what text takes, even escaped
MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image"], "images"),
    **dict.fromkeys(["input_audio", "audio_url", "video_url"], "audio and video"),
    **dict.fromkeys(["file", "input_file", "document"], "files"),
}
# Inside a string these quotes would be escaped, so text that only mentions an image has no match.
_IMAGE = re.compile(rb'"(?:url|image_url|media_type)"\s*:\s*"(?:data:)?image\\?/')

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, schema: type[Body], context: int) -> Body:
    """The limit follows the context, so that nobody waits for a hopeless prompt's tokens."""
    limit = SPARE_BYTES + BYTES_PER_TOKEN * context
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > limit:
            raise _too_long(data, limit, context)
    return await asyncio.to_thread(_parsed, data, schema)  # a long history takes tens of ms


def _parsed(data: bytearray, schema: type[Body]) -> Body:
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


def _too_long(data: bytearray, limit: int, context: int) -> ApiError:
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
