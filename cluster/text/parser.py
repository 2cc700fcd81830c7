"""A chat reply's text to thoughts, answers and calls, the same however the text is cut."""

from collections import deque
from collections.abc import Callable, Sequence

from moeray.cluster.text.call_reader import CallReader
from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.cluster.text.endings import Ending
from moeray.cluster.text.parts import Answer, Call, Part, Thought, Tool
from moeray.cluster.text.stops import find_first

# Reading again what a garbled call swallowed has to stay cheap, as other streams wait meanwhile.
MAX_REREADS = 16
_REREAD_CHARACTERS = 256  # at a time


class ReplyParser:
    """A call is given out whole, once it is known to be one. A garbled one becomes text.

    Line breaks around a thought and around calls are the template's, and are dropped.
    """

    def __init__(
        self,
        thinking: bool,
        calls: CallReader | None,
        tools: Sequence[Tool],
        trims: bool = False,
        keep_control: bool = False,
    ) -> None:
        """`thinking` says that the prompt has opened a thought. `trims` drops first line breaks."""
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
        while self._state == self._in_call and not cut_short:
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
        parser = ReplyParser(False, self._calls, list(self._tools.values()))
        parser._state = parser._in_answer
        parts = [part for text in self._thought for part in parser.push(text)]
        calls: list[Part] = []
        for part in parts + parser.finish(cut_short=False):
            if isinstance(part, Call):
                calls.append(part)
            elif part.text.strip():
                calls.clear()
        return calls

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
            self._call, self._ending, self._state = [gap + marker], None, self._in_call
        else:
            self._skipped = " \n"
        return True

    def _in_call(self) -> bool:
        assert self._calls
        if self._ending is None:
            if (begins := self._calls.begins(self._held, self._tools)) is None:
                return False
            if not begins:
                self._emit(Answer, self._call[0])
                self._state = self._in_answer
                return True
            self._ending = self._calls.ending()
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
        if calls := self._calls.read(text, self._tools):
            self._parts += calls
            self._skipped, self._blank, self._answered = " \n", "", True
            return
        stop = self._calls.first_end(text) if self._rereads < MAX_REREADS else len(text)
        self._emit(Answer, start + text[:stop])
        if stop < len(text):  # sound calls may be among the rest
            rest, size = text[stop:] + self._held, _REREAD_CHARACTERS
            self._waiting.extendleft(rest[n : n + size] for n in range(0, len(rest), size)[::-1])
            self._held = ""
            self._rereads += 1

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
