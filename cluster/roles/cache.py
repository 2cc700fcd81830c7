"""The cache service: prefix blocks on a shared folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from moeray.cluster.cache.catalog import Catalog
from moeray.cluster.cache.disk import Disk
from moeray.cluster.cache.store import DiskStore
from moeray.cluster.roles.worker import Worker
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.workers.engine.store.blocks import Block


class CacheService(Worker):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._disk = Disk()

    def start(self) -> None:
        self._store = DiskStore(self._settings.cache_dir, self._settings.cache_size)

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        return self._disk.call(self._store.load, keys)

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._disk.call(self._store.save, blocks)

    def manage(self, operation: Callable[..., Any], *args: Any) -> Any:
        """Run a method of `Catalog`."""
        return self._disk.call(operation, Catalog(self._store), *args)

    def status(self) -> Status:
        if not (status := super().status()).ready:
            return status
        return replace(status, error=self._disk.error or self._store.stats().error)

    def counters(self) -> dict[str, float]:
        stats = self._store.stats()
        return super().counters() | {
            "cache_blocks": stats.blocks,
            "cache_bytes": stats.bytes,
            "cache_evicted": stats.evicted,
            "cache_refused": stats.refused,
            "cache_damaged": stats.damaged,
        }
