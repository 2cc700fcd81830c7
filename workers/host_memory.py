"""How much memory this process and its children may still take."""

from pathlib import Path

import psutil

# By cgroup version: the folder of the memory controller, its limit, and its use that cannot be
# reclaimed.
_V2 = ("", "memory.max", ("anon", "shmem"))
_V1 = ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))


def available_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The least that the host and any enclosing cgroup have left. Cached files count as free."""
    room = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, held = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            path = folder / limit_file
            if path.exists() and (limit := path.read_text().strip()) != "max":
                room.append(int(limit) - _used(folder / "memory.stat", held))
    return max(min(room), 0)


def _used(stat: Path, names: tuple[str, ...]) -> int:
    rows = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
    return sum(int(count) for name, count in rows if name in names)
