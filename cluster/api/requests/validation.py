"""A request's JSON as its fields, or what is wrong with it."""

import codecs
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from moeray.cluster.api.errors import ApiError
from moeray.cluster.offload import checkpoint

# Half of a surrogate pair. The first two branches skip escaped backslashes and whole pairs.
_HALVES = re.compile(rb"\\(?i:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))")
_ANY_HALF = re.compile(rb"\\u[dD][89a-fA-F]")

Body = TypeVar("Body", bound=BaseModel)


def parsed(data: bytearray) -> Any:
    """Changes `data` in place, since pictures make a body large."""
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    _mend_characters(data)
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


def validated(fields: Any, schema: type[Body], context: Any) -> Body:
    try:
        return schema.model_validate(fields, context=context)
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
    why = "Input should be an object" if details["type"] == "model_type" else details["msg"]
    return path + missing, why.removeprefix("Value error, ")


def _keys(node: Any) -> Any:
    return node if isinstance(node, dict) else ()


def _mend_characters(data: bytearray) -> None:
    """A client that has cut a text within a surrogate pair sends that in every later request."""
    for found in _HALVES.finditer(data) if _ANY_HALF.search(data) else ():
        checkpoint()
        if found[1]:
            data[found.start() : found.end()] = rb"\ufffd"
