"""The time between each request's tokens, which the router cannot see: it gets them in batches."""

from bisect import bisect_left
from collections.abc import Sequence

from moeray.workers.engine.messages import TOKEN_GAPS, Event


class Pace:
    def __init__(self) -> None:
        self.counts = [0] * (len(TOKEN_GAPS) + 1)
        self.seconds = 0.0
        self._last: dict[str, float] = {}

    def observe(self, events: Sequence[Event], now: float) -> None:
        for event in events:
            if event.token is not None:
                if (last := self._last.get(event.request_id)) is not None:
                    self.counts[bisect_left(TOKEN_GAPS, now - last)] += 1
                    self.seconds += now - last
                self._last[event.request_id] = now
            if event.finish:
                self._last.pop(event.request_id, None)
