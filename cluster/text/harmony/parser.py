"""A reply's messages to thoughts, answers and calls, the same however the text is cut."""

import re
from collections.abc import Callable

from moeray.cluster.text.arguments import checked
from moeray.cluster.text.harmony.headers import (
    CHANNEL,
    CONSTRAIN,
    ENDS,
    MESSAGE,
    NAMESPACE,
    RECIPIENT,
    START,
)
from moeray.cluster.text.parts import Answer, Call, Part, Thought
from moeray.cluster.text.reading.markers import Markers
from moeray.cluster.text.reading.stops import find_first

_NAME = r"[^\s<{\ud800-\udfff]+"


class ChannelParser:
    """A message with a recipient is a call, one in `analysis` a thought, any other an answer."""

    def __init__(
        self, markers: Markers, answering: bool, takes_calls: bool, keep_control: bool
    ) -> None:
        """`answering` says that the prompt has opened the last message."""
        start, channel, constrain, message = map(markers.mark, (START, CHANNEL, CONSTRAIN, MESSAGE))
        self._message, self._ends = message, tuple(map(markers.mark, ENDS))
        self._header_starts = (start, channel, constrain, message, RECIPIENT, *self._ends)
        self._text_ends = (*self._ends, start, channel)  # a model may leave an end out
        start, channel, constrain = map(re.escape, (start, channel, constrain))
        # A field that comes twice is the model correcting itself, so the last counts.
        self._fields = re.compile(
            rf"(?:\s*(?:{start}\w*|{channel}\s*(?P<channel>\w*)|{constrain}\w*"
            rf"|{RECIPIENT}(?P<recipient>{_NAME})|json\b|code\b))*\s*"
        )
        self._leftovers = {
            ord(stand_in): markers.spell_out(stand_in) if keep_control else ""
            for stand_in in markers.stand_ins.values()
        }
        self._spell_out, self._takes_calls = markers.spell_out, takes_calls
        self._state: Callable[[], bool] = self._in_text if answering else self._between
        self._kind: type[Thought | Answer] = Answer
        self._callee = ""
        self._pieces: list[str] = []  # of the header, or of the call's arguments
        self._held = ""
        self._parts: list[Part] = []
        self._gaps: dict[type, str] = {}  # what precedes the next text of each kind

    @property
    def thinking(self) -> bool:
        return self._state == self._in_text and self._kind is Thought and not self._callee

    def push(self, text: str) -> list[Part]:
        self._held += text
        while self._state():  # each returns whether it has handed over to another
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        is_text = self._state == self._in_text and not self._callee
        return self.push(self._ends[0]) if is_text or not cut_short else []

    def _between(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(self._header_starts):
            self._state = self._in_header
        elif any(start.startswith(text) for start in self._header_starts):
            return False
        else:
            self._kind, self._state = Answer, self._in_text
        return True

    def _in_header(self) -> bool:
        text, marker = self._taken_until((self._message, *self._ends))
        self._pieces.append(text)
        if not marker:
            return False
        header, self._pieces = "".join(self._pieces), []
        fields = self._fields.match(header)
        assert fields
        # Without the marker that ends a header, the text is whatever is no field.
        is_whole = marker == self._message
        self._held = self._held[len(marker) :] if is_whole else header[fields.end() :] + self._held
        self._kind = Thought if fields["channel"] == "analysis" else Answer
        recipient = fields["recipient"] or "assistant"
        self._callee = "" if recipient == "assistant" else recipient.removeprefix(NAMESPACE)
        self._state = self._in_text
        return True

    def _in_text(self) -> bool:
        text, marker = self._taken_until(self._text_ends)
        if self._callee:
            self._pieces.append(text)
        else:
            self._emit(self._kind, text)
        if not marker:
            return False
        if self._callee:
            self._end_call()
        self._held = self._held.removeprefix(marker) if marker in self._ends else self._held
        self._gaps = dict.fromkeys(self._gaps, "\n\n")
        self._state = self._between
        return True

    def _end_call(self) -> None:
        """One that cannot be made is text."""
        name, text, self._callee, self._pieces = self._callee, "".join(self._pieces), "", []
        if not self._takes_calls:
            return self._emit(Answer, text)
        try:
            self._parts.append(Call(name, checked(self._spell_out(text).strip())))
        except (ValueError, RecursionError):
            self._emit(Answer, text)

    def _taken_until(self, markers: tuple[str, ...]) -> tuple[str, str | None]:
        """The first marker, or what may become one, stays held."""
        at, marker = find_first(self._held, markers)
        text, self._held = self._held[:at], self._held[at:]
        return text, marker

    def _emit(self, kind: type[Thought | Answer], text: str) -> None:
        if text := text.translate(self._leftovers):
            self._parts.append(kind(self._gaps.get(kind, "") + text))
            self._gaps[kind] = ""
