"""Named prefixes as files, which several processes may share."""

import fcntl
import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moeray.cluster.cache.prefix import Prefix
from moeray.workers.errors import UserError
from moeray.workers.machine.private_files import write_private

# Any other error may pass, and is raised: to overlook a record would be to evict what it pins.
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)

log = logging.getLogger(__name__)


class Names:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "names-1"
        self._lock = threading.Lock()
        self._seen: dict[tuple[Path, int, int], Prefix | None] = {}
        self._pinned: frozenset[bytes] = frozenset()

    def all(self) -> dict[str, Prefix]:
        self._refresh()
        return {prefix.name: prefix for prefix in self._seen.values() if prefix}

    def pinned_keys(self) -> frozenset[bytes]:
        """The same object, for as long as no record changes."""
        self._refresh()
        return self._pinned

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a change that depends on what was just read. It holds off other processes too."""
        lock = os.open(self._folder.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def write(self, prefix: Prefix) -> None:
        write_private(self._path(prefix.name), [prefix.model_dump_json().encode()])

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _refresh(self) -> None:
        """Read only the files that have been replaced."""
        with self._lock:
            paths, versions = [], []
            with suppress(*ABSENT):
                paths = [path for path in self._folder.iterdir() if path.suffix == ".json"]
            for path in paths:
                with suppress(*ABSENT):
                    status = os.stat(path)
                    versions.append((path, status.st_ino, status.st_ctime_ns))
            if set(versions) != self._seen.keys():
                seen = {v: self._seen[v] if v in self._seen else _read(v[0]) for v in versions}
                pinned = (prefix for prefix in seen.values() if prefix and prefix.pinned)
                self._pinned = frozenset(key for prefix in pinned for key in prefix.sizes())
                self._seen = seen


def _read(path: Path) -> Prefix | None:
    try:
        return Prefix.model_validate_json(path.read_bytes())
    except (*ABSENT, ValueError, UserError) as error:
        log.warning("The named prefix in %s is unusable: %s", path, type(error).__name__)
        return None
