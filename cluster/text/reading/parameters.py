"""Reading the arguments of a dialect that writes each parameter in tags of its own."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from moeray.cluster.text import schemas
from moeray.cluster.text.arguments import loads, unambiguous
from moeray.cluster.text.dialects import FIELD, Dialect
from moeray.cluster.text.parts import Json, Tool
from moeray.cluster.text.reading.markers import Markers
from moeray.cluster.text.reading.stops import find_first

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class ParameterReader:
    def __init__(self, dialect: Dialect, markers: Markers) -> None:
        assert dialect.parameter
        self._pythonic, self._spell_out = dialect.pythonic, markers.spell_out
        opening, *_, closing = FIELD.split(dialect.parameter)
        self.opening, self.closing = (
            markers.mark(opening.strip('" ')),
            markers.mark(closing.strip()),
        )
        self._end = markers.mark(dialect.end)
        self._opener = re.compile(markers.pattern(dialect.parameter.partition("$value")[0]))
        head = dialect.start + dialect.body.partition("$arguments")[0]
        self._head = re.compile(markers.pattern(head))
        # A value may hold its own end tag. It ends at the one that the next key follows.
        pattern = rf"{markers.pattern(dialect.parameter)}\s*(?={markers.pattern(opening)}|\Z)"
        self._parameter = re.compile(pattern, re.DOTALL)

    def read(self, name: str, text: str, tools: Mapping[str, Tool], ended: bool) -> Json:
        """Raises ValueError if they are garbled. `ended` says that the call's end followed."""
        unclosed = text.count(self.opening) - text.count(self.closing)
        if ended and unclosed == 1 and self._end not in text and not text.endswith(self.closing):
            text += self.closing
        elif unclosed == -1 and re.search(rf"(?:{re.escape(self.closing)}\s*){{2}}\Z", text):
            text = text.removesuffix(self.closing).rstrip()
        root = tools[name].parameters if name in tools else None
        described, arguments = schemas.properties(root), []
        pairs = self._pairs(text, described)
        unseen = described.keys() - {found["key"] for found, _ in pairs}
        for found, stop in pairs:
            key, value = self._spell_out(found["key"]), text[found.start("value") : stop]
            key = plain if (plain := key.strip("\"' ")) in described.keys() - {key} else key
            if self._runs_on(value, unseen, tools):
                raise ValueError
            if flag := found.groupdict().get("string"):
                kinds = {"string"} if flag == "true" else set()
            else:
                kinds = schemas.types(described.get(key, schemas.others(root)), root)
            arguments.append((key, _typed(self._spell_out(value), kinds, self._pythonic)))
        match arguments:  # all of them, wrapped in one that the tool does not have
            case [("arguments", dict(inner))] if "arguments" not in described and described:
                return inner
        return unambiguous(arguments)

    def _pairs(self, text: str, described: Collection[str]) -> list[tuple[re.Match[str], int]]:
        """Each parameter, and where its value stops.

        A value that quotes the format goes on to the next key that the schema describes. Any other
        stops at any key, or one that the model made up would spoil it.
        """
        pairs: list[tuple[re.Match[str], int]] = []
        at, quotes_format = 0, False
        while at < len(text):
            if not (found := self._parameter.match(text, at)):
                raise ValueError
            if quotes_format and described and found["key"] not in described:
                pairs[-1] = (pairs[-1][0], found.end("value"))
            else:
                pairs.append((found, found.end("value")))
                quotes_format = bool(self._opener.search(found["value"]))
            at = found.end()
        return pairs

    def _runs_on(self, value: str, unseen: Collection[str], tools: Collection[str]) -> bool:
        """Whether, for want of a closing tag, it has swallowed another parameter or call."""
        if any(found["key"] in unseen for found in self._opener.finditer(value)):
            return True
        at, _ = find_first(value, (self.closing, self._end))
        return any(
            found["name"] in tools or value.startswith(self.opening, found.end())
            for found in self._head.finditer(value, at)
        )


def _typed(text: str, kinds: set[str], pythonic: bool) -> Any:
    """These dialects do not quote strings, so only the schema tells "20" from 20."""
    is_no_word = bool(kinds) and "string" not in kinds
    try:
        value = loads(_PYTHON_CONSTANTS.get(text.strip(), text) if pythonic or is_no_word else text)
    except ValueError:
        return text
    return text if "string" in kinds and schemas.type_of(value) not in kinds - {"string"} else value
