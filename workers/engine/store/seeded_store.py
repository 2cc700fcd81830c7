"""A store as one model sees it."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from moeray.workers.engine.keys import snapshot_key, stored_key
from moeray.workers.engine.store.blocks import SNAPSHOT, Block, BlockStore


class SeededStore:
    """A store that takes the pool's keys, and binds them to the model's seed."""

    def __init__(self, store: BlockStore, seed: Future[bytes]) -> None:
        self.seed = seed  # every call waits for it
        self._store = store

    def match(self, keys: Iterable[bytes]) -> int:
        """Binds only as far as the store looks, since a long prompt asks after every chunk."""
        return self._store.match(map(self._bind, keys))

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        return self._store.load(list(map(self._bind, keys)))

    def last_snapshot(self, keys: Sequence[bytes]) -> int:
        return self._store.last_snapshot(list(map(self._bind, keys)))

    def load_snapshot(self, page: bytes) -> list[Block]:
        return self._store.load([snapshot_key(self._bind(page))])

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        bound = list(map(self._bound, blocks))
        refused = set(self._store.save(bound))
        return [b.key for b, stored in zip(blocks, bound, strict=True) if stored.key in refused]

    def _bound(self, block: Block) -> Block:
        parent = block.parent and self._bind(block.parent)
        key = snapshot_key(parent) if parent and SNAPSHOT in block.arrays else self._bind(block.key)
        return replace(block, key=key, parent=parent)

    def _bind(self, key: bytes) -> bytes:
        return stored_key(self.seed.result(), key)
