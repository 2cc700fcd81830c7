"""Whether Markdown that arrives in pieces has reached a place inside code."""

import re

_FENCE = re.compile(r"[ \t>]*(?:[-*+] +|\d+\. +)?(`{3,}(?=[^`]*$)|~{3,})(.*)")
# Models also put fences at the end of other text.
_LATE_FENCE = re.compile(r"[^`]*(`{3,})(\w*)")
_KEPT = 256  # characters of a line, at its end


class CodeSpans:
    def __init__(self) -> None:
        self._fence = ""  # that of the open block
        self._line = ""
        self._last = ""
        self._runs = 0  # of backticks, in this line
        self._quoting = False

    def push(self, text: str) -> None:
        self._quoting &= "`" not in text
        *whole, rest = text.split("\n")
        for line in whole:
            self._extend(line)
            self._fence, self._line, self._last, self._runs = self._after_line(), "", "", 0
        self._extend(rest)

    @property
    def inside(self) -> bool:
        return bool(self._after_line()) or self._quoting

    def quotes(self, gap: str) -> bool:
        """Whether a marker is inside code, if it follows after the line breaks `gap`.

        One stray backtick must not swallow a paragraph, so inline code has to begin with a marker.
        """
        is_fence = _FENCE.fullmatch(self._line)
        return self.inside or (self._last == "`" and self._runs % 2 == 1 and not (gap or is_fence))

    def open_span(self) -> None:
        """Before a marker that `quotes` has found to be inside code."""
        self._quoting = not self._after_line()

    def _extend(self, text: str) -> None:
        self._runs += len(re.findall("`+", self._last + text)) - (self._last == "`")
        self._line = (self._line + text)[-_KEPT:]
        self._last = text[-1:] or self._last

    def _after_line(self) -> str:
        found = _FENCE.fullmatch(self._line)
        if not found and (late := _LATE_FENCE.fullmatch(self._line)) and (self._fence or late[2]):
            found = late
        if not found:
            return self._fence
        if not self._fence:
            return found[1]
        return "" if found[1].startswith(self._fence) and not found[2].strip() else self._fence
