"""An attention worker's way to the prefix cache."""

from collections.abc import Sequence
from pathlib import Path

import ray

from moeray.cluster.cache.reader import BlockReader
from moeray.cluster.channels.peer import Peer
from moeray.workers.engine.store.blocks import Block

CACHE_SECONDS = 30


class CacheClient(BlockReader):
    """A `BlockStore` that saves through the cache service, and reads the folder itself.

    Through the object store, a restore would be copied twice more, and be slower than the disk.
    """

    def __init__(self, folder: Path, peer: Peer) -> None:
        super().__init__(folder)
        self._peer = peer

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._peer.call("save", ray.put(list(blocks)), timeout=CACHE_SECONDS)
