"""A call's arguments, as JSON."""

import json
import re
from typing import Any

from pydantic_core import from_json

from moeray.cluster.text.parts import Call, Json

_STRING = re.compile(r'"[^"\\]*(?:\\[^\x00-\x1f][^"\\]*)*"?')
# Half of a surrogate pair, raw or escaped. The group skips whole pairs and escaped backslashes.
_HALVES = re.compile(r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..|[\ud800-\udfff]")
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


def unambiguous(pairs: list[tuple[str, Any]]) -> Json:
    """Two values for one key may be two calls in one. Taking the last would mix them."""
    values = dict(pairs)
    if any(values[key] != value for key, value in pairs):
        raise ValueError
    return values


DECODER = json.JSONDecoder(object_pairs_hook=unambiguous)


def dumps(value: Any) -> str:
    """As templates write it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def loads(text: str) -> Any:
    """Raises ValueError for whatever could not be written out again, such as 1e999."""
    dumps(value := from_json(text.encode(), allow_inf_nan=False))
    return value


def arguments_of(call: Call) -> Json:
    """Clients send back calls that other models garbled. Those count as having no arguments."""
    try:
        arguments = loads(_HALVES.sub(lambda found: found[1] or "\ufffd", call.arguments))
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def escaped(text: str) -> str:
    """Models put raw line breaks and tabs in strings, which JSON forbids."""
    return _STRING.sub(lambda found: found[0].translate(_ESCAPES), text)


def _balanced(text: str) -> str:
    """Without a last brace too many. A missing one is added if nothing is nested."""
    bare = _STRING.sub("", text)
    opened, closed = bare.count("{"), bare.count("}")
    if closed == opened + 1 and text.endswith("}"):
        return text[:-1].rstrip()
    return text + "}" if (opened, closed) == (1, 0) and not text[-1].isdigit() else text


def checked(arguments: str) -> str:
    """The model's own spacing is kept, so that the turn renders the same when it comes back."""
    arguments = "{}" if arguments in ("", "null") else _balanced(escaped(arguments))
    if isinstance(value := loads(arguments), str) and value.startswith("{"):  # encoded twice
        return checked(value)
    if not isinstance(DECODER.decode(arguments), dict):
        raise ValueError
    return arguments
