"""Telling the marker that ends a call from one in its arguments, in one pass over the text."""

from collections.abc import Sequence
from typing import Protocol


class Ending(Protocol):
    """Follows one call, which its reader cuts at `markers`."""

    markers: Sequence[str]

    def reached(self, text: str, marker: str | None) -> bool:
        """Takes the next text, and the marker after it. Says whether that ends the call."""


class JsonEnding:
    """An end counts outside strings. If it is a bracket itself, it has to be the outermost."""

    def __init__(self, ends: Sequence[str]) -> None:
        self.markers: Sequence[str] = (*ends, '"', r"\"", "\\\\", *("[]{}" if "]" in ends else ""))
        self._ends = ends
        self._quoted = False
        self._depth = 0

    def reached(self, text: str, marker: str | None) -> bool:
        self._quoted ^= marker == '"'
        if self._quoted:
            return False
        self._depth += (marker in ("[", "{")) - (marker in ("]", "}"))
        return marker in self._ends and self._depth <= 0


class TagEnding:
    """Values are not escaped. So an end counts before any parameter, or right after one."""

    def __init__(self, end: str, opening: str, closing: str, tail: str) -> None:
        """`opening` and `closing` surround a parameter, and `tail` follows the last."""
        self.markers: Sequence[str] = (end, opening, closing)
        self._tail = tail
        self._opened = False
        self._since_closing: str | None = None  # without white space; None inside a value

    def reached(self, text: str, marker: str | None) -> bool:
        end, opening, closing = self.markers
        if self._since_closing is not None:
            since = self._since_closing + "".join(text.split())
            self._since_closing = since if self._tail.startswith(since) else None
        if marker == end and (not self._opened or self._since_closing == self._tail):
            return True
        if marker:
            self._opened |= marker == opening
            self._since_closing = "" if marker == closing else None
        return False
