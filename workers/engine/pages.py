"""Who holds which page of the KV pool. Slots are counted in the same way."""

from collections import OrderedDict


class PagePool:
    """A page is held, cached (full and keyed, but unheld) or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        # A stack, so that memory already touched is used again before any more is.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # longest unused first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def allocate(self) -> int:
        """Hold a page to write to. One must be free."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Hold a page that `find` returned."""
        self._cached.pop(page, None)
        self.holders[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Let others find a held page under a new key. It must not be written again."""
        self._pages[key] = page
        self._keys[page] = key

    def settle(self, page: int, key: bytes) -> int:
        """Publish a held page, or trade it for one that has the key. Returns which is held."""
        if (twin := self.find(key)) is None:
            self.publish(page, key)
            return page
        self.share(twin)
        self.release(page)
        return twin

    def release(self, page: int, spent: bool = False) -> None:
        """A `spent` one is used again before any other."""
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if spent and page in self._keys:
            del self._pages[self._keys.pop(page)]
        if page in self._keys:
            self._cached[page] = None
        else:
            self._blank.append(page)

    def demote(self, page: int) -> None:
        """If it is cached, it gives way before the others."""
        if page in self._cached:
            self._cached.move_to_end(page, last=False)
