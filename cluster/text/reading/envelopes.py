"""Calls that are written as JSON objects, each with a name and arguments."""

import re
from typing import Any

from moeray.cluster.text.arguments import DECODER, checked, dumps, escaped
from moeray.cluster.text.parts import Call

FENCE = "```json"
_BETWEEN = re.compile(r"(?:[\s,]|<tool_call>)*(?:\}\s*\Z)?")  # a model may close one brace too many


def read_envelopes(text: str) -> list[Call]:
    """One, a list of them, or several in a row. Raises ValueError if any is garbled."""
    text = text.strip()
    if text.startswith(FENCE):
        text = text.removeprefix(FENCE).removesuffix("```").strip()
    calls: list[Call] = []
    text, at = escaped(text), 0
    if text.count("{") == 2 and text.count("}") == 1 and text.endswith("}"):
        text += "}"  # with nothing nested, it can only be the last that is missing
    while at < len(text):
        found, end = DECODER.raw_decode(text, at)
        calls += map(_opened, found if found and isinstance(found, list) else [found])
        at = between.end() if (between := _BETWEEN.match(text, end)) else end
    return calls


def _opened(envelope: Any) -> Call:
    """Any further key would be an argument that has slipped out, or a tool's definition."""
    fields = envelope if isinstance(envelope, dict) else {}
    match [(key, fields[key]) for key in sorted(fields.keys() - {"id", "type"})]:
        case [("function", dict(inner))]:
            return _opened(inner)
        case [("name", str(name))] | [("arguments", None), ("name", str(name))] if name:
            return Call(name, "{}")
        case [("arguments", str(text)), ("name", str(name))] if name:
            return Call(name, checked(text))
        case [("arguments", dict(given)), ("name", str(name))] if name:
            return Call(name, checked(dumps(given)))
        case [("name", str(name)), ("parameters", dict(given))] if name:  # Granite's slip
            return Call(name, checked(dumps(given)))
    raise ValueError
