"""Which block to evict next. No I/O."""

import heapq
from collections import Counter
from dataclasses import dataclass

from moeray.workers.engine.keys import snapshot_key

LAST_WORTH = 16  # times that of another snapshot, if none follows it: a conversation goes on there


@dataclass(slots=True)
class Entry:
    parent: bytes | None
    size: int
    used: int  # nanoseconds since the epoch


class Index:
    """Blocks form a forest, and one is useless without its parent, so only leaves are evicted.

    A snapshot is no child in that sense. It stays as long as its page, unless it is thinned out.
    """

    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}
        self.bytes = self.snapshot_bytes = 0
        self._snapshots: dict[bytes, bytes] = {}  # by the page that each follows
        self._pinned: frozenset[bytes] = frozenset()
        self._children: Counter[bytes | None] = Counter()
        self._heap: list[tuple[int, bytes]] = []  # every leaf that is not pinned, among stale items

    def put(self, key: bytes, entry: Entry) -> None:
        self.remove(key)
        self.entries[key] = entry
        self.bytes += entry.size
        if entry.parent and key == snapshot_key(entry.parent):
            self._snapshots[entry.parent] = key
            self.snapshot_bytes += entry.size
        else:
            self._children[entry.parent] += 1
        heapq.heappush(self._heap, (entry.used, key))

    def remove(self, key: bytes) -> None:
        entry = self.entries.pop(key, None)
        if entry is None:
            return
        self.bytes -= entry.size
        if entry.parent and self._snapshots.get(entry.parent) == key:
            del self._snapshots[entry.parent]
            self.snapshot_bytes -= entry.size
            return
        if orphan := self._snapshots.get(key):
            heapq.heappush(self._heap, (self.entries[orphan].used, orphan))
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
            if entry and entry.used == used and self._is_loose(key) and key not in self._pinned:
                return key
            heapq.heappop(self._heap)
        # Damaged headers can make a cycle, which has no leaf.
        return next((key for key in self.entries if key not in self._pinned), None)

    def least_useful_snapshot(self, now: int) -> bytes | None:
        """That whose loss would cost the fewest pages for its age, so old ones thin out evenly.

        None if there is only one.
        """
        gaps, followed = {}, set()
        for page, key in self._snapshots.items():
            gaps[key], before = self._gap(page)
            followed.add(before)

        def worth(key: bytes) -> float:
            age = max(now - self.entries[key].used, 0) + 10**9
            return gaps[key] * (1 if key in followed else LAST_WORTH) / age

        loose = gaps.keys() - self._pinned
        return min(loose, key=worth) if len(loose) > 1 else None

    def _gap(self, page: bytes | None) -> tuple[int, bytes | None]:
        """The pages since the snapshot before this page's, and that snapshot."""
        for pages in range(len(self.entries)):
            if page is None or page not in self.entries:
                return pages * (page is None), None
            if pages and page in self._snapshots:
                return pages, self._snapshots[page]
            page = self.entries[page].parent
        return 0, None  # a cycle

    def _is_loose(self, key: bytes) -> bool:
        page = self.entries[key].parent
        attached = page is not None and page in self.entries and self._snapshots.get(page) == key
        return self.is_leaf(key) and not attached
