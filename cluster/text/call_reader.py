"""Tool calls from a dialect's text.

transformers has a declarative parser. But it ends a call at an end marker inside an argument,
raises at a marker that is only mentioned, and takes a call that was cut short for a whole one.
"""

import re
from collections.abc import Collection, Mapping

from moeray.cluster.text.arguments import checked, dumps, escaped, loads
from moeray.cluster.text.dialects import Dialect
from moeray.cluster.text.endings import Ending, JsonEnding
from moeray.cluster.text.markers import FIELD_PATTERNS, Markers
from moeray.cluster.text.parameters import ParameterReader
from moeray.cluster.text.parts import Call, Tool
from moeray.cluster.text.stops import find_first
from moeray.cluster.text.tokenizer import Tokenizer

_NAME = re.compile(FIELD_PATTERNS["name"])


class CallReader:
    """For the text that a `Detokenizer` with these `stand_ins` gives."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._dialect = dialect
        self._markers = markers = Markers(tokenizer)
        self.stand_ins, self.spell_out = markers.stand_ins, markers.spell_out
        self.starts = tuple(map(markers.mark, filter(None, [dialect.start, dialect.other_start])))
        self._end = markers.mark(dialect.end)
        self._ends = tuple(map(markers.mark, filter(None, [dialect.end, dialect.other_end])))
        self.wrappers = tuple(markers.mark(text.strip()) for text in dialect.section if text)
        # Models may go from a thought straight to a call. Only a control token is proof of that.
        openers = (*self.starts, *self.wrappers)
        self.sure_starts = {t: s for t, s in self.stand_ins.items() if s in openers}
        self._body = re.compile(rf"\s*{markers.pattern(dialect.body)}\s*", re.DOTALL)
        self._parameters = ParameterReader(dialect, markers) if dialect.parameter else None
        # With no tag around the name, any word after a start marker could pass for a call.
        self._bare_name = bool(dialect.parameter) and dialect.body.startswith("$name")

    def begins(self, text: str, tools: Collection[str]) -> bool | None:
        """Whether a call's body does, or None if it is too early to say.

        If not, the model is only mentioning a start marker.
        """
        if not (first := text.lstrip()[:1]):
            return None
        if self._dialect.enveloped:
            return first in "[{"
        if (wanted := self._dialect.body.lstrip()[0]) != "$":
            return first == wanted
        if not (found := _NAME.match(text)):
            return False
        if not (self._parameters and self._bare_name):
            return True
        rest, opening = text[found.end() :], self._parameters.opening
        if rest.startswith((opening, self._end)):
            return rest.startswith(opening) or found["name"] in tools
        return None if opening.startswith(rest) or self._end.startswith(rest) else False

    def ending(self) -> Ending:
        """For a call that has just begun."""
        return self._parameters.ending() if self._parameters else JsonEnding(self._ends)

    def first_end(self, text: str) -> int:
        """Where a garbled call is taken to stop, since its quotes and tags cannot be trusted."""
        at, marker = find_first(text, self._ends)
        return at + len(marker) if marker else len(text)

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        """From what follows a start, with its end if it has one. Empty if that is no call."""
        # A list's end is part of its JSON.
        body = text.removesuffix(self._ends[-1] if self._dialect.listed else self._end)
        try:
            if self._dialect.enveloped:
                return self._open_envelopes(body)
            call = self._read_named(body, tools)
        except ValueError:
            return []
        is_doubtful = self._bare_name and (body == text or call.arguments == "{}")
        return [] if is_doubtful and call.name not in tools else [call]

    def _open_envelopes(self, body: str) -> list[Call]:
        found, calls = loads(escaped(self._markers.spell_out(body))), []
        for envelope in found if found and isinstance(found, list) else [found]:
            match envelope:
                case {"name": str(name), "arguments": dict(arguments)} if name:
                    calls.append(Call(name, dumps(arguments)))
                case {"name": str(name), "arguments": str(text)} if name:
                    calls.append(Call(name, checked(text)))
                # Granite's slip. With more keys, it is a copy of the tool's definition.
                case {"name": str(name), "parameters": dict(given), **rest} if name and not rest:
                    calls.append(Call(name, dumps(given)))
                case {"name": str(name), **rest} if name and rest in ({}, {"arguments": None}):
                    calls.append(Call(name, "{}"))
                case _:
                    raise ValueError
        return calls

    def _read_named(self, body: str, tools: Mapping[str, Tool]) -> Call:
        if not (found := self._body.fullmatch(body)):
            raise ValueError
        name, text = found["name"], found["arguments"].strip()
        if self._parameters:
            return Call(name, dumps(self._parameters.read(name, text, tools)))
        return Call(name, checked(self._markers.spell_out(text)))
