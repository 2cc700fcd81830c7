"""Which block to evict next. No I/O."""

import heapq
from collections import Counter
from dataclasses import dataclass


@dataclass(slots=True)
class Entry:
    parent: bytes | None
    size: int
    used: int  # nanoseconds since the epoch


class Index:
    """Blocks form a forest, and one is useless without its parent, so only leaves are evicted."""

    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}
        self.bytes = 0
        self._pinned: frozenset[bytes] = frozenset()
        self._children: Counter[bytes | None] = Counter()
        self._heap: list[tuple[int, bytes]] = []  # every leaf that is not pinned, among stale items

    def put(self, key: bytes, entry: Entry) -> None:
        self.remove(key)
        self.entries[key] = entry
        self.bytes += entry.size
        self._children[entry.parent] += 1
        heapq.heappush(self._heap, (entry.used, key))

    def remove(self, key: bytes) -> None:
        entry = self.entries.pop(key, None)
        if entry is None:
            return
        self.bytes -= entry.size
        self._children[entry.parent] -= 1
        if not self._children[entry.parent]:
            del self._children[entry.parent]
            if entry.parent is not None and entry.parent in self.entries:
                heapq.heappush(self._heap, (self.entries[entry.parent].used, entry.parent))

    def pin(self, keys: frozenset[bytes]) -> None:
        """These, and no others."""
        if keys is not self._pinned:
            for key in (self._pinned - keys) & self.entries.keys():
                heapq.heappush(self._heap, (self.entries[key].used, key))
            self._pinned = keys

    def is_leaf(self, key: bytes) -> bool:
        return key not in self._children

    def oldest_leaf(self) -> bytes | None:
        """None if every block is pinned."""
        while self._heap:
            used, key = self._heap[0]
            entry = self.entries.get(key)
            if entry and entry.used == used and self.is_leaf(key) and key not in self._pinned:
                return key
            heapq.heappop(self._heap)
        # Damaged headers can make a cycle, which has no leaf.
        return next((key for key in self.entries if key not in self._pinned), None)
