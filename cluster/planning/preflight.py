"""What about a host would stop or slow its workers, found before any weight loads."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from moeray.cluster.placement import Placement
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import NodeMemory
from moeray.workers.machine.topology import read_setting
from moeray.workers.planning.plan import BLOCK_STORE_BYTES, GB

UNEVEN_CORES = 1.25


def overfull_nodes(
    placement: Placement, needs: Mapping[str, int], nodes: Mapping[int, NodeMemory]
) -> dict[int, int]:
    """And what each needs. A worker that is bound to a node is killed when that node is full."""
    needed: Counter[int] = Counter()
    for member in placement.members:
        for node in member.memory_nodes:
            needed[node] += needs.get(member.name, 0) // len(member.memory_nodes)
    bound = {member.numa_node for member in placement.members}
    return {
        n: needed[n] for n, memory in nodes.items() if n in bound and needed[n] > memory.available
    }


def require_room_on_nodes(
    placement: Placement, needs: Mapping[str, int], nodes: Mapping[int, NodeMemory]
) -> None:
    for node, needed in overfull_nodes(placement, needs, nodes).items():
        raise UserError(
            f"NUMA node {node} needs {needed / GB:.1f} GB for its workers, but has "
            f"{nodes[node].available / GB:.1f} GB available. Free its memory, or use "
            "--expert-workers 1, which is bound to no node and is slower."
        )


def advice(
    placement: Placement, store_bytes: int = BLOCK_STORE_BYTES, root: Path = Path("/")
) -> Iterator[str]:
    experts = placement.of("expert")
    if "[never]" in read_setting(root / "sys/kernel/mm/transparent_hugepage/enabled"):
        yield (
            "Huge pages are off, which slows decode. Run: "
            "echo madvise > /sys/kernel/mm/transparent_hugepage/enabled"
        )
    bound = any(member.memory_nodes for member in experts)
    if bound and read_setting(root / "proc/sys/kernel/numa_balancing") not in ("", "0"):
        yield "NUMA balancing is on, which stalls workers. Run: sysctl kernel.numa_balancing=0"
    cores = [len(member.cpus) for member in experts]
    if bound and max(cores) > max(UNEVEN_CORES * min(cores), min(cores) + 1):
        yield (
            f"The expert workers have from {min(cores)} to {max(cores)} cores, and the slowest "
            "sets the pace. Allow as many CPUs on each NUMA node."
        )
    shared = root / "dev/shm"
    if not shared.is_dir() or shutil.disk_usage(shared).free < store_bytes:
        yield (
            f"/dev/shm has under {store_bytes >> 20} MiB free, so Ray passes cache blocks and long "
            f"prompts through the disk. With Docker, add --shm-size {(store_bytes >> 30) + 1}g."
        )
