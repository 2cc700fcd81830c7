"""The memory that a plan may use, on the host and on each of its NUMA nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moeray.cluster.status import Status
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import NodeMemory, available_bytes, node_memory, total_bytes
from moeray.workers.machine.topology import Topology
from moeray.workers.planning.plan import GB


@dataclass(frozen=True)
class Room:
    available: int
    nodes: dict[int, NodeMemory]

    @classmethod
    def described(cls, memory: int, topology: Topology) -> "Room":
        """Another machine's memory is taken to be spread evenly."""
        each = memory // max(len(topology.memory_nodes), 1)
        return cls(memory, dict.fromkeys(topology.memory_nodes, NodeMemory(each, each)))

    @classmethod
    def here(cls, memory: int | None = None, running: Sequence[Status] = ()) -> "Room":
        """What is available, with that of the workers that the plan is for or that it replaces.

        A user who states the `memory` knows better.
        """
        nodes = node_memory()
        if memory is not None:
            if memory > (total := total_bytes()):
                raise UserError(
                    f"--memory is {memory / GB:.1f} GB, but this host or container has "
                    f"{total / GB:.1f} GB. Lower it."
                )
            return cls(memory, {at: NodeMemory(n.total, n.total) for at, n in nodes.items()})
        held: Counter[int] = Counter()
        for status in running:
            own = list(nodes) if status.numa_node is None else [status.numa_node]
            held.update(dict.fromkeys(own, (status.resident_bytes or 0) // max(len(own), 1)))
        return cls(
            available_bytes() + sum(status.resident_bytes or 0 for status in running),
            {at: NodeMemory(n.total, n.available + held[at]) for at, n in nodes.items()},
        )
