"""Reading a request's JSON, within a limit."""

import codecs
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from moeray.cluster.api.errors import ApiError

SPARE_BYTES = 1 << 20
BYTES_PER_TOKEN = 32  # several times what text takes, even escaped

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, schema: type[Body], context: int) -> Body:
    """The limit follows the context, so that nobody waits for a hopeless prompt's tokens."""
    limit = SPARE_BYTES + BYTES_PER_TOKEN * context
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > limit:
            raise ApiError(
                400,
                f"The request is over {limit} bytes, too long for the maximum context length of "
                f"{context} tokens. Shorten it, or raise --max-context.",
                code="context_length_exceeded",
            )
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200] or None
        why = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        why = "This is not supported" if first["type"] == "extra_forbidden" else why
        message = f"{param or 'The body'}: {why.removeprefix('Value error, ')}."
        raise ApiError(400, message, param=param) from None
