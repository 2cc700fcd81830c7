"""Tool calls from a dialect's text, as models really write it.

transformers has a declarative parser. But it ends a call at an end marker inside an argument,
raises at a marker that is only mentioned, and takes a call that was cut short for a whole one.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from moeray.cluster.text.arguments import checked, dumps
from moeray.cluster.text.dialects import FIELD, HERMES, Dialect
from moeray.cluster.text.parts import Call, Tool
from moeray.cluster.text.reading.endings import Ending, JsonEnding, TagEnding
from moeray.cluster.text.reading.envelopes import FENCE, read_envelopes
from moeray.cluster.text.reading.markers import FIELD_PATTERNS, Markers
from moeray.cluster.text.reading.parameters import ParameterReader
from moeray.cluster.text.reading.stops import find_first
from moeray.cluster.text.tokenizer import Tokenizer

_NAME = re.compile(FIELD_PATTERNS["name"])


class CallReader:
    """For the text that a `Detokenizer` with these `stand_ins` gives."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._dialect = dialect
        self._markers = markers = Markers(tokenizer)
        self.stand_ins, self.spell_out = markers.stand_ins, markers.spell_out

        def marked(*texts: str | None) -> tuple[str, ...]:
            return tuple(markers.mark(text.strip()) for text in texts if text)

        # Qwen3-Coder's body is an element, which is a call without the tags around it too.
        head, *_, tail = FIELD.split(dialect.body)
        own_tags = bool(dialect.parameter and tail)
        self.body_start = head.strip() if own_tags else None
        self._body_end = tail.strip() if own_tags else ""
        self.starts = marked(dialect.start, dialect.other_start, self.body_start)
        self.wrappers = marked(*dialect.section)
        self._end = markers.mark(dialect.end)
        self._ends = marked(dialect.end, dialect.other_end, dialect.section[1])
        # What a grammar takes for the beginning of the calls.
        self.triggers = self.wrappers[:1] or marked(dialect.start, dialect.other_start)
        # Models may go from a thought straight to a call. Only a control token is proof of that.
        openers = (*self.starts, *self.wrappers)
        self.sure_starts = {t: s for t, s in self.stand_ins.items() if s in openers}
        bodies = dialect.body.removesuffix(own_tags * tail), *dialect.other_bodies
        self._bodies = [re.compile(rf"\s*{markers.pattern(b)}\s*", re.DOTALL) for b in bodies]
        self._parameters = ParameterReader(dialect, markers) if dialect.parameter else None
        # With no tag around the name, any word after a start marker could pass for a call.
        self._bare_name = bool(dialect.parameter) and dialect.body.startswith("$name")
        self._knows_envelopes = dialect.enveloped or dialect.start == HERMES.start

    def begins(self, text: str, tools: Collection[str]) -> bool | None:
        """Whether a call's body does, or None if it is too early to say.

        If not, the model is only mentioning a start marker.
        """
        text = text.lstrip()
        if not text or (self._dialect.enveloped and FENCE.startswith(text)):
            return None
        if self._dialect.enveloped or self._is_envelope(text):
            return text.startswith(("[", "{", FENCE))
        if self.body_start:
            return self._element_begins(text, self.body_start)
        if self._parameters and not self._bare_name:
            return text[0] == self._dialect.body.lstrip()[0]
        if not (found := _NAME.match(text)):
            return False
        if not self._parameters:
            return True
        rest, opening = text[found.end() :], self._parameters.opening
        if rest.startswith((opening, self._end, "{")):
            return rest.startswith(opening) or found["name"] in tools
        return None if opening.startswith(rest) or self._end.startswith(rest) else False

    def ending(self, text: str) -> Ending:
        """For a call that has just begun with `text`."""
        if self._parameters and not self._is_envelope(text):
            element = (self.body_start, self._body_end) if self.body_start else ()
            return TagEnding(
                self._ends, self._parameters.opening, self._parameters.closing, element
            )
        return JsonEnding(self._ends)

    def first_end(self, text: str) -> int:
        """Where a garbled call is taken to stop, since its quotes and tags cannot be trusted."""
        at, marker = find_first(text, self._ends)
        return at + len(marker) if marker else len(text)

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        """From what follows a start, with its end if it has one. Empty if that is no call."""
        ends = (end for end in self._ends if end != "]")  # a list's end is part of its JSON
        body = text.removesuffix(next((end for end in ends if text.endswith(end)), ""))
        try:
            if self._dialect.enveloped or self._is_envelope(body):
                calls = read_envelopes(self._markers.spell_out(body))
                return calls if self._dialect.enveloped or offered(calls, tools) else []
            pieces = self._bodies_in(body.rstrip().removesuffix(self._body_end), tools)
            calls = [self._read_named(piece, tools, ended=body != text) for piece in pieces]
        except (ValueError, RecursionError):
            return []
        is_doubtful = self._bare_name and (body == text or calls[0].arguments == "{}")
        return [] if is_doubtful and not offered(calls, tools) else calls

    def _element_begins(self, text: str, start: str) -> bool | None:
        assert self._parameters
        name, closed, rest = text.removeprefix(start).partition(">")
        if not text.startswith(start) or not closed:
            is_name = text.startswith(start) and (not name or _NAME.fullmatch(name))
            return None if is_name or start.startswith(text) else False
        rest, sequels = rest.lstrip(), (self._parameters.opening, "{", self._body_end, self._end)
        if rest.startswith(sequels):
            return True
        return None if any(sequel.startswith(rest) for sequel in sequels) else False

    def _is_envelope(self, text: str) -> bool:
        """Models that share Qwen 3's tags fall back into its format."""
        return self._knows_envelopes and text.lstrip().startswith("{")

    def _bodies_in(self, text: str, tools: Collection[str]) -> Iterator[str]:
        """One tag may hold several. Where nothing ends a body, a tool's name begins the next."""
        start = 0
        if self._parameters and self.body_start:
            closing, first, last = map(
                re.escape, (self._parameters.closing, self.body_start, self._body_end)
            )
            tags = "|".join(map(re.escape, (self._dialect.start, self._dialect.end)))
            joint = rf"(?:{closing}|{first}[^<>]*>)(\s*{last}(?:\s|{tags})*)(?={first})"
            for found in re.finditer(joint, text):
                yield text[start : found.start(1)]
                start = found.end()
        if self._parameters and self._bare_name:
            closing, opening = map(re.escape, (self._parameters.closing, self._parameters.opening))
            for found in re.finditer(rf"{closing}{_NAME.pattern}(?={opening}|\Z)", text):
                if found["name"] in tools:
                    yield text[start : (start := found.start("name"))]
        yield text[start:]

    def _read_named(self, body: str, tools: Mapping[str, Tool], ended: bool) -> Call:
        for pattern in self._bodies:
            found = pattern.fullmatch(body)
            if found and (pattern is self._bodies[0] or found["name"] in tools):
                with suppress(ValueError):
                    name, text = found["name"], found["arguments"].strip()
                    if self._parameters and not text.startswith("{"):
                        return Call(name, dumps(self._parameters.read(name, text, tools, ended)))
                    return Call(name, checked(self._markers.spell_out(text)))
        raise ValueError


def offered(calls: Iterable[Call], tools: Collection[str]) -> bool:
    return all(call.name in tools for call in calls)
