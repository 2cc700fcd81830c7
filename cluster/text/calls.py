"""Tool calls to and from a dialect's text.

transformers has a declarative parser. But it ends a call at an end marker inside an argument,
raises at a marker that is only mentioned, and takes a call that was cut short for a whole one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

from pydantic_core import from_json

from moeray.cluster.text import schemas
from moeray.cluster.text.dialects import Dialect, frame
from moeray.cluster.text.endings import Ending, JsonEnding, TagEnding
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.tokenizer import Tokenizer

FIELD = re.compile(r"\$([a-z]+)")
_PATTERNS = {
    "name": r'\s*(?P<name>[^\s<>"`{\ud800-\udfff]{1,256})\s*',
    "index": r"\d+\s*",
    "arguments": r"(?P<arguments>.*)",
    "key": r"(?P<key>[^\n]*?)",
    "string": r"(?P<string>true|false)",
    "value": r"(?P<value>.*?)",
}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template has them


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
        self.wrappers = tuple(self._mark(text.strip()) for text in dialect.section if text)
        # Models may go from a thought straight to a call. Only a control token is proof of that.
        openers = (*self.starts, *self.wrappers)
        self.sure_starts = {t: s for t, s in self.stand_ins.items() if s in openers}
        self._body = re.compile(rf"\s*{self._pattern(dialect.body)}\s*", re.DOTALL)
        self._parameter = None
        if dialect.parameter:
            # A value may hold its own end tag. It ends at the one that the next key follows.
            following = self._pattern(dialect.parameter.partition("$")[0])
            pattern = rf"{self._pattern(dialect.parameter)}\s*(?={following}|\Z)"
            self._parameter = re.compile(pattern, re.DOTALL)
        self._spellings = {ord(s): tokenizer.decode([t]) for t, s in self.stand_ins.items()}

    def may_begin(self, character: str) -> bool:
        """Whether a call's body can. If not, the model is only mentioning a start marker."""
        if self._dialect.enveloped:
            return character in "[{"
        first = self._dialect.body.lstrip()[0]
        return character.isalnum() or character in "_-" if first == "$" else character == first

    def ending(self) -> Ending:
        """For a call that has just begun."""
        if self._dialect.parameter is None:
            return JsonEnding(self._end)
        opening, *_, closing = FIELD.split(self._dialect.parameter)
        tail = FIELD.split(self._dialect.body)[-1]
        return TagEnding(self._end, *(self._mark(s.strip()) for s in (opening, closing, tail)))

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        """From what follows a start, with its end if it has one. Empty if that is no call."""
        body = text if self._dialect.listed else text.removesuffix(self._end)
        try:
            if self._dialect.enveloped:
                return self._open_envelopes(body)
            return [self._read_named(body, tools)]
        except ValueError:
            return []

    def _open_envelopes(self, body: str) -> list[Call]:
        found, calls = loads(body.translate(self._spellings)), []
        for envelope in found if found and isinstance(found, list) else [found]:
            match envelope:
                case {"name": str(name), "arguments": dict(arguments)} if name:
                    calls.append(Call(name, dumps(arguments)))
                case {"name": str(name), "arguments": str(text)} if name:
                    calls.append(Call(name, _checked(text)))
                case {"name": str(name), **rest} if name and not rest:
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
        described, arguments, at = schemas.properties(root), {}, 0
        while at < len(text):
            if not (found := self._parameter.match(text, at)):
                raise ValueError
            key, value = (found[field].translate(self._spellings) for field in ("key", "value"))
            if flag := found.groupdict().get("string"):
                kinds = {"string"} if flag == "true" else set()
            else:
                kinds = schemas.types(described.get(key), root)
            arguments[key], at = _typed(value, kinds), found.end()
        return Call(name, dumps(arguments))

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


def _checked(arguments: str) -> str:
    """The model's own spacing is kept, so that the turn renders the same when it comes back."""
    if not isinstance(loads(arguments := arguments or "{}"), dict):
        raise ValueError
    return arguments


def _typed(text: str, kinds: set[str]) -> Any:
    """These dialects do not quote strings, so only the schema tells "20" from 20."""
    try:
        value = loads(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    return text if "string" in kinds and schemas.type_of(value) not in kinds - {"string"} else value
