"""The CPUs that this process may use, and binding a worker to some of them."""

import ctypes
import math
import os
import platform
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from moeray.workers.machine.cgroups import MEMBERSHIP, enclosing

SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # libc has no wrapper for this system call
MPOL_BIND, MPOL_INTERLEAVE = 2, 3


@dataclass(frozen=True)
class Cpu:
    id: int
    node: int
    sibling: int = 0  # 0 for the first allowed thread of its physical core, 1 for the next...
    socket: int = 0


@dataclass(frozen=True)
class Topology:
    cpus: tuple[Cpu, ...]
    memory_nodes: frozenset[int] = frozenset({0})
    quota: int | None = None  # cores' worth of time that the container may use

    @property
    def default_threads(self) -> int:
        cores = sum(cpu.sibling == 0 for cpu in self.cpus)
        return min(cores, self.quota or cores)

    def pick(self, threads: int) -> list[Cpu]:
        """Whole cores before hyperthreads, evenly from each node. Sorted by socket and node."""
        peers: dict[tuple[int, int], list[Cpu]] = {}
        for cpu in self.cpus:
            peers.setdefault((cpu.sibling, cpu.node), []).append(cpu)
        turn = {cpu: at for group in peers.values() for at, cpu in enumerate(group)}
        chosen = sorted(self.cpus, key=lambda cpu: (cpu.sibling, turn[cpu], cpu.node))[:threads]
        return sorted(chosen, key=lambda cpu: (cpu.socket, cpu.node, turn[cpu], cpu.sibling))


def discover(
    sysfs: Path = Path("/sys"),
    allowed: Collection[int] | None = None,
    membership: Path = MEMBERSHIP,
) -> Topology:
    allowed = os.sched_getaffinity(0) if allowed is None else allowed
    system = sysfs / "devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _read_list(folder / "cpulist")
    }
    cpus = []
    for cpu in sorted(allowed):
        siblings = _read_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        earlier = sum(other < cpu and other in allowed for other in siblings)
        socket = int(read_setting(system / f"cpu/cpu{cpu}/topology/physical_package_id") or 0)
        cpus.append(Cpu(cpu, node_of.get(cpu, 0), earlier, socket))
    memory_nodes = frozenset(_read_list(system / "node/has_memory"))
    quotas = map(_read_quota, enclosing("cpu", membership, sysfs / "fs/cgroup"))
    return Topology(tuple(cpus), memory_nodes, min(filter(None, quotas), default=None))


def bind(cpus: Sequence[int], nodes: Sequence[int]) -> bool:
    """Confine this thread, and those it starts, to `cpus` and to the memory of `nodes`.

    Its pages are dealt to several nodes in turn, since all of their cores will read them.

    False if the kernel refuses to bind memory, as Docker does without CAP_SYS_NICE. Pages
    then go to the node of the thread that first touches them.
    """
    os.sched_setaffinity(0, cpus)
    if not nodes:
        return False
    words = max(nodes) // 64 + 1
    mask = (ctypes.c_ulong * words)()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    policy = MPOL_INTERLEAVE if nodes[1:] else MPOL_BIND
    number, bits = SET_MEMPOLICY[platform.machine()], ctypes.c_ulong(64 * words + 1)
    return bool(ctypes.CDLL(None).syscall(number, policy, mask, bits) == 0)


def read_setting(path: Path) -> str:
    """Empty where the kernel lacks the feature."""
    return path.read_text().strip() if path.exists() else ""


def _read_list(path: Path) -> list[int]:
    """A list such as `0-3,8`."""
    spans = [part.split("-") for part in read_setting(path).split(",") if part]
    return [at for span in spans for at in range(int(span[0]), int(span[-1]) + 1)]


def _read_quota(folder: Path) -> int | None:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2, or version 1
    allowance, period = " ".join(read_setting(folder / name) for name in names).split() or ("", "")
    return math.ceil(int(allowance) / int(period)) if allowance.isdigit() else None
