"""How much memory this process and its children may still take."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from moeray.workers.machine.cgroups import MEMBERSHIP, enclosing
from moeray.workers.machine.topology import read_setting

# For cgroup versions 2 and 1: the limit, and the use that cannot be reclaimed.
LIMITS = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}
CGROUPS = Path("/sys/fs/cgroup")
ARC_STATS = Path("/proc/spl/kstat/zfs/arcstats")
MFD_CLOEXEC = 1
RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


@dataclass(frozen=True)
class NodeMemory:
    total: int
    available: int


def available_bytes(
    membership: Path = MEMBERSHIP, root: Path = CGROUPS, arc: Path = ARC_STATS
) -> int:
    """The least that the host and any enclosing cgroup have left. Cached files count as free."""
    room = [limit - used for limit, used in _limits(membership, root)]
    return max(min([psutil.virtual_memory().available + zfs_cache_bytes(arc), *room]), 0)


def total_bytes(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(membership, root))])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def zfs_cache_bytes(arc: Path = ARC_STATS) -> int:
    """What ZFS gives back when memory runs short. The kernel counts it as used."""
    stats = {row[0]: row[-1] for row in map(str.split, read_setting(arc).splitlines())}
    return max(int(stats.get("size", 0)) - int(stats.get("c_min", 0)), 0)


def node_memory(sysfs: Path = Path("/sys"), arc: Path = ARC_STATS) -> dict[int, NodeMemory]:
    nodes, paths = {}, list(sysfs.glob("devices/system/node/node[0-9]*/meminfo"))
    zfs_cache = zfs_cache_bytes(arc)
    for path in paths:
        rows = [line.split() for line in path.read_text().splitlines() if line.endswith("kB")]
        sizes = {name.rstrip(":"): int(kib) << 10 for _, _, name, kib, _ in rows}
        free = sum(sizes.get(name, 0) for name in RECLAIMABLE) + zfs_cache // len(paths)
        available = min(free, sizes["MemTotal"])
        nodes[int(path.parent.name.removeprefix("node"))] = NodeMemory(sizes["MemTotal"], available)
    return nodes


def _limits(membership: Path, root: Path) -> Iterator[tuple[int, int]]:
    """Each enclosing cgroup's limit and use."""
    for folder in enclosing("memory", membership, root):
        for name, held in LIMITS.items():
            if (folder / name).exists() and (limit := (folder / name).read_text().strip()) != "max":
                yield int(limit), _used(folder / "memory.stat", held)


def _used(stat: Path, names: tuple[str, ...]) -> int:
    rows = map(str.split, stat.read_text().splitlines() if stat.exists() else ())
    return sum(int(count) for name, count in rows if name in names)


def shared_file(name: str) -> int:
    """Memory with a descriptor and no path. conda's Python is built without os.memfd_create."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if file < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return file
