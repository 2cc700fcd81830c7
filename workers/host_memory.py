"""How much memory this process and its children may still take."""

from pathlib import Path

import psutil

from moeray.workers.cgroups import MEMBERSHIP, enclosing

# For cgroup versions 2 and 1: the limit, and the use that cannot be reclaimed.
LIMITS = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


def available_bytes(membership: Path = MEMBERSHIP, root: Path = Path("/sys/fs/cgroup")) -> int:
    """The least that the host and any enclosing cgroup have left. Cached files count as free."""
    room = [psutil.virtual_memory().available]
    for folder in enclosing("memory", membership, root):
        for name, held in LIMITS.items():
            if (folder / name).exists() and (limit := (folder / name).read_text().strip()) != "max":
                room.append(int(limit) - _used(folder / "memory.stat", held))
    return max(min(room), 0)


def _used(stat: Path, names: tuple[str, ...]) -> int:
    rows = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
    return sum(int(count) for name, count in rows if name in names)
