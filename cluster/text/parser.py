"""A chat reply's text to thoughts, answers and calls, the same however the text is cut."""

import re
from collections.abc import Callable, Sequence

from moeray.cluster.text.calls import CallReader
from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.cluster.text.parts import Answer, Part, Thought, Tool
from moeray.cluster.text.stops import find_first

_STAND_IN = re.compile("[\ud800-\udfff]")


class ReplyParser:
    """A call is given out whole, once it is known to be one. A garbled one becomes text.

    Line breaks around a thought and around calls are the template's, and are dropped.
    """

    def __init__(self, thinking: bool, calls: CallReader | None, tools: Sequence[Tool]) -> None:
        """`thinking` says that the prompt has opened a thought."""
        self._calls = calls
        self._tools = {tool.name: tool for tool in tools}
        self._openers = (*calls.starts, *calls.wrappers) if calls else ()
        # Models may go from a thought straight to a call. Only a control token is proof of that.
        self._thought_ends = (THOUGHT, *filter(_STAND_IN.search, self._openers))
        self._state: Callable[[], bool] = self._in_thought if thinking else self._at_start
        self._parts: list[Part] = []
        self._held = ""
        self._skipped = "\n" if thinking else ""  # dropped until there is other text
        self._opening = ""  # of the call being read, in case it proves to be text
        self._searched = 0  # how much of that call has no end in it

    @property
    def thinking(self) -> bool:
        return self._state == self._in_thought

    def push(self, text: str) -> list[Part]:
        self._held += text
        while self._state():  # each returns whether it has handed over to another
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        if self.thinking:
            self._emit(Thought, self._held.rstrip("\n"))
        elif self._state != self._in_call:
            self._emit(Answer, self._held)
        elif not cut_short and not self._read_call(len(self._held), ended=False):
            self._emit(Answer, self._opening + self._held)
        parts, self._parts, self._held = self._parts, [], ""
        return parts

    def _at_start(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._skipped, self._state = text[len(THINK) :], "\n", self._in_thought
        elif THINK.startswith(text):
            return False
        else:
            self._state = self._in_answer
        return True

    def _in_thought(self) -> bool:
        if not self._emit_until(Thought, self._thought_ends):
            return False
        self._held = self._held.lstrip("\n").removeprefix(THOUGHT)
        self._skipped, self._state = "\n", self._in_answer
        return True

    def _in_answer(self) -> bool:
        if not (marker := self._emit_until(Answer, self._openers)):
            return False
        assert self._calls
        gap, _, self._held = self._held.partition(marker)
        if marker in self._calls.starts:
            self._opening, self._searched, self._state = gap + marker, 0, self._in_call
        else:
            self._skipped = " \n"
        return True

    def _in_call(self) -> bool:
        assert self._calls
        first, end = self._held.lstrip()[:1], self._calls.end
        if first and not self._calls.may_begin(first):
            self._emit(Answer, self._opening)
            self._state = self._in_answer
            return True
        # An end marker before which the call is not whole is part of an argument.
        while (at := self._held.find(end, self._searched)) >= 0:
            if self._read_call(at, ended=True):
                self._held = self._held[at + len(end) :]
                self._skipped, self._state = " \n", self._in_answer
                return True
            self._searched = at + 1
        self._searched = max(self._searched, len(self._held) - len(end) + 1)
        return False

    def _read_call(self, length: int, ended: bool) -> bool:
        assert self._calls
        calls = self._calls.read(self._held[:length], ended, self._tools)
        self._parts += calls or ()
        return bool(calls)

    def _emit_until(self, kind: type[Thought | Answer], markers: Sequence[str]) -> str | None:
        """Keeps the first marker, or what may become one, and the line breaks before it."""
        at, marker = find_first(self._held, markers)
        text = self._held[:at].rstrip("\n") if markers else self._held
        self._held = self._held[len(text) :]
        self._emit(kind, text)
        return marker

    def _emit(self, kind: type[Thought | Answer], text: str) -> None:
        if text := _STAND_IN.sub("", text).lstrip(self._skipped):
            self._skipped = ""
            self._parts.append(kind(text))
