"""Telling whether a file has changed, without reading it."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """Equal stamps prove that nothing was written, since `changed` cannot be set back."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def matches(self, other: "Stamp") -> bool:
        """Weaker: it allows for a new owner, mode or link, as when a volume is mounted again."""
        return (self.size, self.modified) == (other.size, other.modified)
