"""How much a cache folder may hold. The folder remembers it, and only a flag lowers it."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from moeray.cluster.cache import blockfile
from moeray.workers.machine.private_files import write_private

DEFAULT_CACHE_BYTES = 20 << 30
STEP_BYTES = 1 << 30  # a measured limit is the next multiple
OVERRUN = 1.5  # servers that share a folder stay below this many times its limit
RECORD = "limit-1.json"


def limit_of(folder: Path, given: int | None) -> int | None:
    """The limit that a server starts with. None if the folder is yet to be measured."""
    if given is not None:
        return given
    if record := _Record.read(folder):
        return record.max_bytes
    return None if os.path.exists(blockfile.root_in(folder)) else DEFAULT_CACHE_BYTES


class Limit:
    """One server's view of it. All that share a folder follow the flag of the last to start."""

    def __init__(self, folder: Path, given: int | None) -> None:
        self._folder = folder
        self._stored = _Record.read(folder)
        own = None if given is None else _Record(int(given), given=True)
        self._record = own or self._stored or _Record(DEFAULT_CACHE_BYTES, given=False)
        self.known = bool(own or self._stored)  # until then, nothing may be evicted for size
        self.refresh()

    @property
    def bytes(self) -> int:
        return self._record.max_bytes

    def refresh(self) -> None:
        """Follow what another server has recorded, and record what the folder does not know."""
        stored = _Record.read(self._folder)
        if stored != self._stored:
            self._stored, self.known = stored, stored is not None
            if stored and (stored.given or not self._record.given):
                self._record = stored
        if self.known and self._record != stored and self.bytes:
            with suppress(OSError):  # a read-only folder still serves
                self._record.write(self._folder)
                self._stored = self._record

    def measured(self, held: int) -> None:
        """Make room for blocks that were stored under a limit of which there is no record."""
        self.refresh()
        unexplained = not self._record.given and held > OVERRUN * self.bytes
        if held > self.bytes and (unexplained or not self.known):
            self._record = _Record((held // STEP_BYTES + 1) * STEP_BYTES, given=False)
        self.known = True
        self.refresh()


@dataclass(frozen=True)
class _Record:
    max_bytes: int
    given: bool  # by a flag

    @classmethod
    def read(cls, folder: Path) -> "_Record | None":
        """A wrong digit could empty the cache, so a record with any flaw is none."""
        with suppress(OSError, ValueError, TypeError, LookupError):
            fields = json.loads((folder / RECORD).read_bytes())
            record = cls(fields["max_bytes"], fields["given"])
            if fields["checksum"] == record._checksum():
                return record
        return None

    def write(self, folder: Path) -> None:
        fields = asdict(self) | {"checksum": self._checksum()}
        write_private(folder / RECORD, [json.dumps(fields).encode(), b"\n"])

    def _checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps([self.max_bytes, self.given]).encode())
