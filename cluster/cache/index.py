"""Which block to evict next. No I/O."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from moeray.workers.engine.keys import snapshot_key

LIKELY_WORTH = 16  # times that of another, for a likely snapshot or the last of its branch


@dataclass(slots=True)
class Entry:
    parent: bytes | None
    size: int
    used: int  # nanoseconds since the epoch
    likely: bool = False  # as `Block` has it


class Gap(NamedTuple):
    pages: int
    before: bytes | None  # the snapshot at which it begins


class Index:
    """Blocks form a forest, and one is useless without its parent, so only leaves are evicted.

    A snapshot is no child in that sense. It stays as long as its page, unless it is thinned out.
    """

    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}
        self.bytes = self.snapshot_bytes = 0
        self._snapshots: dict[bytes, bytes] = {}  # by the page that each follows
        self._gaps: dict[bytes, Gap] = {}  # by snapshot, as they were at the last thinning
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
        gaps = self._measure_gaps()
        followed = {gap.before for gap in gaps.values()}

        def worth(key: bytes) -> float:
            entry = self.entries[key]
            weight = LIKELY_WORTH if entry.likely or key not in followed else 1
            return weight * gaps[key].pages / (max(now - entry.used, 0) + 10**9)

        loose = gaps.keys() - self._pinned
        return min(loose, key=worth) if len(loose) > 1 else None

    def _measure_gaps(self) -> dict[bytes, Gap]:
        """Only those that may have changed, since together they span nearly every page."""
        pages, old = {key: page for page, key in self._snapshots.items()}, self._gaps
        new = {key: self._gap(pages[key]) for key in pages.keys() - old.keys()}
        changed = {gap.before for gap in new.values()} | (old.keys() - pages.keys())
        self._gaps = new | {
            key: self._gap(pages[key]) if gap.before in changed else gap
            for key, gap in old.items()
            if key in pages
        }
        return self._gaps

    def _gap(self, page: bytes | None) -> Gap:
        """From the snapshot before this page's."""
        for pages in range(len(self.entries)):
            if page is None or page not in self.entries:
                return Gap(pages * (page is None), None)
            if pages and page in self._snapshots:
                return Gap(pages, self._snapshots[page])
            page = self.entries[page].parent
        return Gap(0, None)  # a cycle

    def _is_loose(self, key: bytes) -> bool:
        page = self.entries[key].parent
        attached = page is not None and page in self.entries and self._snapshots.get(page) == key
        return self.is_leaf(key) and not attached
