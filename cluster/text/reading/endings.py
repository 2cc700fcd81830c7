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

    def __init__(
        self, ends: Sequence[str], opening: str, closing: str, element: Sequence[str] = ()
    ) -> None:
        """`opening` and `closing` surround a parameter, and `element` may surround them all."""
        self.markers: Sequence[str] = (*ends, opening, closing, *element)
        self._ends, self._opening, self._closing, self._element = ends, opening, closing, element
        self._outside = True  # of any value, with only white space since the last
        self._opened = False

    def reached(self, text: str, marker: str | None) -> bool:
        self._outside &= not text.strip()
        if marker in self._ends and (self._outside or not self._opened):
            return True
        if marker in self._element:  # a further call in the same tag may have no parameter
            self._opened &= not (self._outside and marker == self._element[0])
        elif marker:
            self._opened |= marker == self._opening
            self._outside = marker == self._closing
        return False
