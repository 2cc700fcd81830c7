"""Tool calls to and from a dialect's text.

transformers has a declarative parser. But it ends a call at an end marker inside an argument,
raises at a marker that is only mentioned, and takes a call that was cut short for a whole one.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from string import Template
from typing import Any

from pydantic_core import from_json

from moeray.cluster.text import schemas
from moeray.cluster.text.dialects import Dialect, frame
from moeray.cluster.text.endings import Ending, JsonEnding, TagEnding
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.stops import find_first
from moeray.cluster.text.tokenizer import Tokenizer

FIELD = re.compile(r"\$([a-z]+)")
_PATTERNS = {
    "name": r'\s*(?P<name>[^\s<>"`{\ud800-\udfff]{1,256})\s*',
    "index": r"\d+\s*",
    "arguments": r"(?P<arguments>.*)",
    "key": r"(?P<key>[^\n<]*?)",
    "string": r"(?P<string>true|false)",
    "value": r"(?P<value>.*?)",
}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NAME = re.compile(_PATTERNS["name"])
_STRING = re.compile(r'"[^"\\]*(?:\\[^\x00-\x1f][^"\\]*)*"?')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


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
        arguments = loads(call.arguments)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def write_calls(dialect: Dialect, calls: Sequence[Call], first_index: int = 0) -> str:
    def arguments(call: Call) -> str:
        if dialect.parameter is None:
            return call.arguments
        return "".join(
            Template(dialect.parameter).substitute(
                key=key,
                string=dumps(isinstance(value, str)),
                value=value if isinstance(value, str) else dumps(value),
            )
            for key, value in arguments_of(call).items()
        )

    before, between, after = frame(dialect)
    bodies = [
        Template(dialect.body).substitute(name=call.name, index=index, arguments=arguments(call))
        for index, call in enumerate(calls, first_index)
    ]
    return before + between.join(bodies) + after


class CallReader:
    """A dialect, in the text that a `Detokenizer` with these `stand_ins` gives.

    A control token's stand-in is a lone surrogate, which no bytes decode to. So a model that
    spells a marker out, as when it quotes a file, does not make a call.
    """

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self.stand_ins: dict[int, str] = {}
        self._dialect = dialect
        self._tokenizer = tokenizer
        self.starts = tuple(map(self._mark, filter(None, [dialect.start, dialect.other_start])))
        self._end = self._mark(dialect.end)
        self._ends = tuple(map(self._mark, filter(None, [dialect.end, dialect.other_end])))
        self.wrappers = tuple(self._mark(text.strip()) for text in dialect.section if text)
        # Models may go from a thought straight to a call. Only a control token is proof of that.
        openers = (*self.starts, *self.wrappers)
        self.sure_starts = {t: s for t, s in self.stand_ins.items() if s in openers}
        self._body = re.compile(rf"\s*{self._pattern(dialect.body)}\s*", re.DOTALL)
        self._parameter = None
        # With no tag around the name, any word after a start marker could pass for a call.
        self._bare_name = bool(dialect.parameter) and dialect.body.startswith("$name")
        if dialect.parameter:
            opening, *_, closing = FIELD.split(dialect.parameter)
            self._opening, self._closing = (self._mark(tag.strip()) for tag in (opening, closing))
            self._opener = re.compile(self._pattern(dialect.parameter.partition("$value")[0]))
            head = dialect.start + dialect.body.partition("$arguments")[0]
            self._head = re.compile(self._pattern(head))
            # A value may hold its own end tag. It ends at the one that the next key follows.
            following = self._pattern(opening)
            pattern = rf"{self._pattern(dialect.parameter)}\s*(?={following}|\Z)"
            self._parameter = re.compile(pattern, re.DOTALL)
        self._spellings = {ord(s): tokenizer.decode([t]) for t, s in self.stand_ins.items()}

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
        if not self._bare_name:
            return True
        rest = text[found.end() :]
        if rest.startswith((self._opening, self._end)):
            return rest.startswith(self._opening) or found["name"] in tools
        return None if self._opening.startswith(rest) or self._end.startswith(rest) else False

    def ending(self) -> Ending:
        """For a call that has just begun."""
        if self._dialect.parameter is None:
            return JsonEnding(self._ends)
        tail = self._mark(FIELD.split(self._dialect.body)[-1].strip())
        return TagEnding(self._end, self._opening, self._closing, tail)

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
        found, calls = loads(_escaped(body.translate(self._spellings))), []
        for envelope in found if found and isinstance(found, list) else [found]:
            match envelope:
                case {"name": str(name), "arguments": dict(arguments)} if name:
                    calls.append(Call(name, dumps(arguments)))
                case {"name": str(name), "arguments": str(text)} if name:
                    calls.append(Call(name, _checked(text)))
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
        if self._parameter is None:
            return Call(name, _checked(text.translate(self._spellings)))
        root = tools[name].parameters if name in tools else None
        described, arguments = schemas.properties(root), {}
        pairs = self._pairs(self._parameter, text, described)
        unseen = described.keys() - {found["key"] for found, _ in pairs}
        for found, stop in pairs:
            key, value = found["key"].translate(self._spellings), text[found.start("value") : stop]
            if self._runs_on(value, unseen, tools):
                raise ValueError
            if flag := found.groupdict().get("string"):
                kinds = {"string"} if flag == "true" else set()
            else:
                kinds = schemas.types(described.get(key, schemas.others(root)), root)
            arguments[key] = _typed(value.translate(self._spellings), kinds, self._dialect.pythonic)
        return Call(name, dumps(arguments))

    def _pairs(
        self, parameter: re.Pattern[str], text: str, described: Collection[str]
    ) -> list[tuple[re.Match[str], int]]:
        """Each parameter, and where its value stops.

        A value that quotes the format goes on to the next key that the schema describes. Any other
        stops at any key, or one that the model made up would spoil it.
        """
        pairs: list[tuple[re.Match[str], int]] = []
        at, quotes_format = 0, False
        while at < len(text):
            if not (found := parameter.match(text, at)):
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
        at, _ = find_first(value, (self._closing, self._end))
        return any(
            found["name"] in tools or value.startswith(self._opening, found.end())
            for found in self._head.finditer(value, at)
        )

    def _mark(self, text: str) -> str:
        def spell(piece: str | int) -> str:
            if isinstance(piece, str):
                return piece
            if piece not in self._tokenizer.control_ids:
                return self._tokenizer.decode([piece])
            return self.stand_ins.setdefault(piece, chr(0xD800 + len(self.stand_ins)))

        return "".join(map(spell, self._tokenizer.split(text)))

    def _pattern(self, form: str) -> str:
        """White space may vary, except beside a value, where it would be part of it."""
        pattern = ""
        for at, piece in enumerate(FIELD.split(form)):
            if at % 2 == 0:
                words = re.split(r"\s+", self._mark(piece.replace("><", "> <")))
                pattern += r"\s*".join(map(re.escape, words))
            else:
                pattern += _PATTERNS[piece]
        value = _PATTERNS["value"]
        return pattern.replace(rf"\s*{value}\s*", rf"\n?{value}\n?")


def _escaped(text: str) -> str:
    """Models put raw line breaks and tabs in strings, which JSON forbids."""
    return _STRING.sub(lambda found: found[0].translate(_ESCAPES), text)


def _checked(arguments: str) -> str:
    """The model's own spacing is kept, so that the turn renders the same when it comes back."""
    arguments = "{}" if arguments in ("", "null") else _escaped(arguments)
    if not isinstance(loads(arguments), dict):
        raise ValueError
    return arguments


def _typed(text: str, kinds: set[str], pythonic: bool) -> Any:
    """These dialects do not quote strings, so only the schema tells "20" from 20."""
    is_no_word = bool(kinds) and "string" not in kinds
    try:
        value = loads(_PYTHON_CONSTANTS.get(text.strip(), text) if pythonic or is_no_word else text)
    except ValueError:
        return text
    return text if "string" in kinds and schemas.type_of(value) not in kinds - {"string"} else value
