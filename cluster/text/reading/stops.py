"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """The marker that is complete first, and its place; or where one may be beginning, and None."""
    if not markers:
        return len(text), None
    if hits := [(at + len(m), at, m) for m in markers if (at := text.find(m)) >= 0]:
        return min(hits)[1:]
    for at in range(max(0, len(text) - max(map(len, markers))), len(text)):
        tail = text[at:]
        if any(marker.startswith(tail) for marker in markers):
            return at, None
    return len(text), None


class Stops:
    """Lets text through until a stop string."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        """With `keep`, the stop string is let through too."""
        self._keep = keep
        self.met: str | None = None
        self._stops = [text for text in stops if text]
        self._held = ""
        self.armed = True

    def push(self, new: str) -> str:
        """The text that nothing later can change."""
        if self.met:
            return ""
        text = self._held + new
        at, self.met = find_first(text, self._stops if self.armed else ())
        self._held = "" if self.met else text[at:]
        return text[:at] + (self.met if self.met and self._keep else "")

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
