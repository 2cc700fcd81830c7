"""Where a sequence's fixed state is worth keeping: wherever a later prompt is likely to part.

A place is a count of whole pages.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.messages import Request

WORTHWHILE_PAGES = 3  # fewer are computed again sooner than a snapshot is saved and read
INTERVAL_PAGES = 32
REPLY_PAGES = 4  # a reply may come back changed anywhere, if only in how it is tokenized
OPENING_TOKENS = 16  # a template's opening of the reply, which the next prompt may spell otherwise
FEWEST_TOKENS = WORTHWHILE_PAGES * PAGE_TOKENS + OPENING_TOKENS


def prompt_place(tokens: int) -> int:
    """The last before the reply's opening, or 0 if the prompt is too short to have one."""
    return (tokens - OPENING_TOKENS) // PAGE_TOKENS if tokens >= FEWEST_TOKENS else 0


def shared_pages(keys: Sequence[bytes], others: Sequence[bytes]) -> int:
    places = range(min(len(keys), len(others)))
    return bisect_left(places, True, key=lambda place: keys[place] != others[place])


class SnapshotPlaces:
    """One request's. Its stop tokens are taken to end messages."""

    def __init__(self, request: Request) -> None:
        ends = np.flatnonzero(np.isin(request.prompt, request.stop_tokens)) + 1
        self._message_ends: list[int] = np.unique(ends // PAGE_TOKENS).tolist()
        # After the system prompt, and before thoughts that the template will drop.
        likely = *self._message_ends[:1], request.first_thought // PAGE_TOKENS
        self.prompt_end = prompt_place(len(request.prompt))
        self.forks = {self.prompt_end}
        self.forks |= {place for place in likely if place >= WORTHWHILE_PAGES}

    def within(self, kept: int, after: int, last: int) -> Iterator[int]:
        """Those beyond `after`, up to `last`. `kept` is that of the latest snapshot before them."""
        while True:
            forks = (place for place in self.forks if place > after)
            kept = after = max(min([self._interval(kept), *forks]), after + 1)
            if kept > last:
                return
            yield kept

    def _interval(self, kept: int) -> int:
        """In a prompt it ends early where a message does, since edits begin there."""
        if kept >= self.prompt_end:
            return kept + REPLY_PAGES
        longest = kept + INTERVAL_PAGES
        at = bisect_left(self._message_ends, longest + 1) - 1
        ended = self._message_ends[at] if at >= 0 else 0
        return ended if ended >= kept + INTERVAL_PAGES // 2 else longest
