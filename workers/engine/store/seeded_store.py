"""A store as one model sees it."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from moeray.workers.engine.keys import stored_key
from moeray.workers.engine.store.blocks import Block, BlockStore


class SeededStore:
    """A `BlockStore` that takes the pool's keys, and binds them to the model's seed."""

    def __init__(self, store: BlockStore, seed: Future[bytes]) -> None:
        self.seed = seed  # every call waits for it
        self._store = store

    def match(self, keys: Iterable[bytes]) -> int:
        """Binds only as far as the store looks, since a long prompt asks after every chunk."""
        return self._store.match(map(self._bind, keys))

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        return self._store.load(list(map(self._bind, keys)))

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        bind = self._bind
        bound = [Block(bind(b.key), b.parent and bind(b.parent), b.arrays) for b in blocks]
        refused = set(self._store.save(bound))
        return [b.key for b, stored in zip(blocks, bound, strict=True) if stored.key in refused]

    def _bind(self, key: bytes) -> bytes:
        return stored_key(self.seed.result(), key)
