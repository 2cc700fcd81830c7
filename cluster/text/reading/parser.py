"""A chat reply's text to thoughts, answers and calls, the same however the text is cut."""

import re
from collections import deque
from collections.abc import Callable, Sequence

from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.cluster.text.parts import Answer, Call, Part, Thought, Tool
from moeray.cluster.text.reading.call_reader import CallReader, offered
from moeray.cluster.text.reading.code_spans import CodeSpans
from moeray.cluster.text.reading.endings import Ending
from moeray.cluster.text.reading.stops import find_first

# Reading again what a garbled call swallowed has to stay cheap, as other streams wait meanwhile.
MAX_REREADS = 16
_REREAD_CHARACTERS = 256  # at a time
_STAND_IN = re.compile("([\ud800-\udfff])")


class ReplyParser:
    """A call is given out whole, once it is known to be one. A garbled one becomes text.

    Line breaks around a thought and around calls are the template's, and are dropped.
    A call inside Markdown's code is only shown, unless the reply ends with it.
    """

    def __init__(
        self,
        thinking: bool,
        calls: CallReader | None,
        tools: Sequence[Tool],
        trims: bool = False,
        keep_control: bool = False,
        guided: bool = False,
    ) -> None:
        """`thinking` says that the prompt has opened a thought. `trims` drops first line breaks.

        `guided` says that a grammar holds the calls, so one that it has not seen begin is none.
        """
        self._guided = guided
        self._triggered = False
        self._code = CodeSpans()
        self._shown: list[str] = []  # a marker inside code, and what has followed
        self._trial: ReplyParser | None = None  # reads that as if it were not inside code
        self._tried: list[Part] = []
        self._is_trial = False
        self._calls = calls
        self._leftovers = {  # stand-ins that turn out to be part of no call
            ord(stand_in): calls.spell_out(stand_in) if calls and keep_control else ""
            for stand_in in (calls.stand_ins.values() if calls else ())
        }
        self._tools = {tool.name: tool for tool in tools}
        self._openers = (*calls.starts, *calls.wrappers) if calls else ()
        self._thought_ends = (THOUGHT, *(calls.sure_starts.values() if calls else ()))
        self._state: Callable[[], bool] = self._in_thought if thinking else self._at_start
        self._parts: list[Part] = []
        self._waiting: deque[str] = deque()  # follows what is held
        self._held = ""
        self._blank = ""  # after a thought, white space is no answer until other text follows
        self._answered = False
        self._rereads = 0
        self._skipped = "\n" if trims else ""  # dropped until there is other text
        self._thought: list[str] = []
        self._call: list[str] = []  # the start of the call being read, then its text so far
        self._own = ""  # that start, if it is part of the text too
        self._ending: Ending | None = None  # once that text is known to begin as a call does

    @property
    def thinking(self) -> bool:
        return self._state == self._in_thought

    def push(self, text: str) -> list[Part]:
        self._waiting.append(text)
        while self._waiting:
            self._held += self._waiting.popleft()
            while self._state():  # each returns whether it has handed over to another
                pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        """A call that was cut short is dropped."""
        parts: list[Part] = []
        while self._trial or (self._state == self._in_call and not cut_short):
            if self._trial:
                self._end_trial(self._trial, cut_short)
            else:
                self._call.append(self._held)
                self._held = ""
                self._end_call()
            parts += self.push("")
        if self.thinking:
            self._emit(Thought, self._held.rstrip("\n"))
        elif self._state != self._in_call:
            self._emit(Answer, self._held)
        if self._calls and self._thought and not (cut_short or self._answered):
            self._parts += self._calls_ending_thought()
        parts, self._parts, self._held = parts + self._parts, [], ""
        return parts

    def _calls_ending_thought(self) -> list[Part]:
        """Some models call a tool in their thought, and stop. One that text follows is a draft."""
        parser = self._for_an_answer()
        parts = [part for text in self._thought for part in parser.push(text)]
        calls: list[Part] = []
        for part in parts + parser.finish(cut_short=False):
            if isinstance(part, Call):
                calls.append(part)
            elif part.text.strip():
                calls.clear()
        return calls

    def _for_an_answer(self) -> "ReplyParser":
        parser = ReplyParser(False, self._calls, [], guided=self._guided)
        parser._state, parser._tools = parser._in_answer, self._tools
        return parser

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
        if self._code.quotes(gap) and not self._is_trial:
            self._trial, self._shown = self._for_an_answer(), [gap + marker]
            self._trial._is_trial, self._state = True, self._in_code
            self._tried = self._trial.push(marker)
            return True
        self._triggered |= marker in self._calls.triggers
        if marker not in self._calls.starts:
            self._skipped = " \n"
        elif self._guided and not self._triggered:
            self._emit(Answer, gap + marker)
        else:
            own = marker if marker == self._calls.body_start else ""
            self._call, self._held = [gap + marker.removesuffix(own)], own + self._held
            self._own = own
            self._ending, self._state = None, self._in_call
        return True

    def _in_code(self) -> bool:
        """A character at a time, so that the verdict comes at one place however the text is cut."""
        assert self._trial
        for at, character in enumerate(self._held, 1):
            self._shown.append(character)
            self._tried += (new := self._trial.push(character))
            if _has_text(new):
                self._held = self._held[at:]
                self._show()
                return True
        self._held = ""
        return False

    def _end_trial(self, trial: "ReplyParser", cut_short: bool) -> None:
        parts = self._tried + trial.finish(cut_short)
        calls = [part for part in parts if isinstance(part, Call)]
        if cut_short or _has_text(parts) or not calls:
            return self._show()
        self._trial = None
        self._give(calls)

    def _show(self) -> None:
        marker, rest = self._shown[0], "".join(self._shown[1:])
        self._trial, self._state = None, self._in_answer
        self._code.open_span()
        self._emit(Answer, marker)
        if len(rest) > _REREAD_CHARACTERS and self._rereads >= MAX_REREADS:
            self._emit(Answer, rest)
        else:
            self._rereads += len(rest) > _REREAD_CHARACTERS
            self._reread(rest)

    def _in_call(self) -> bool:
        assert self._calls
        if self._ending is None:
            if (begins := self._calls.begins(self._held, self._tools)) is None:
                return False
            if not begins:
                self._emit(Answer, self._call[0] + self._own)
                self._held, self._state = self._held.removeprefix(self._own), self._in_answer
                return True
            self._ending = self._calls.ending(self._held)
        at, marker = find_first(self._held, self._ending.markers)
        text, self._held = self._held[:at], self._held[at + len(marker or "") :]
        self._call.append(text + (marker or ""))
        if self._ending.reached(text, marker):
            self._end_call()
        return marker is not None

    def _end_call(self) -> None:
        assert self._calls
        self._state = self._in_answer
        start, text = self._call[0], "".join(self._call[1:])
        calls = self._calls.read(text, self._tools)
        is_sure = self._triggered or start.strip() in self._calls.sure_starts.values()
        if calls and (is_sure or offered(calls, self._tools)):
            return self._give(calls)
        stop = self._calls.first_end(text) if self._rereads < MAX_REREADS else len(text)
        self._emit(Answer, start + text[:stop])
        if stop < len(text):  # sound calls may be among the rest
            self._rereads += 1
            self._reread(text[stop:])

    def _give(self, calls: Sequence[Call]) -> None:
        self._parts += calls
        self._skipped, self._blank, self._answered = " \n", "", True
        self._state, self._code = self._in_answer, CodeSpans()

    def _reread(self, text: str) -> None:
        rest, size = text + self._held, _REREAD_CHARACTERS
        self._waiting.extendleft(rest[n : n + size] for n in range(0, len(rest), size)[::-1])
        self._held = ""

    def _emit_until(self, kind: type[Thought | Answer], markers: Sequence[str]) -> str | None:
        """Keeps the first marker, or what may become one, and the line breaks before it."""
        at, marker = find_first(self._held, markers)
        text = self._held[:at].rstrip("\n") if markers else self._held
        self._held = self._held[len(text) :]
        self._emit(kind, text)
        return marker

    def _emit(self, kind: type[Thought | Answer], text: str) -> None:
        if kind is Thought:
            self._thought.append(text)
        elif self._calls:
            text = "".join(map(self._followed, _STAND_IN.split(text)))
        if not (text := text.translate(self._leftovers).lstrip(self._skipped)):
            return
        self._skipped = ""
        if kind is Thought:
            self._parts.append(Thought(text))
        elif self._thought and not self._answered and text.isspace():
            self._blank += text
        else:
            self._parts.append(Answer(self._blank + text))
            self._blank, self._answered = "", True

    def _followed(self, text: str) -> str:
        """Inside code, a control token is shown."""
        assert self._calls
        text = self._calls.spell_out(text) if self._code.inside else text
        self._code.push(text)
        return text


def _has_text(parts: Sequence[Part]) -> bool:
    return any(isinstance(part, Answer) and part.text.strip() for part in parts)
