"""The versioned table that tells each worker where it runs and what it holds."""

import secrets
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Literal

from pydantic import BaseModel, ConfigDict

from moeray.workers.machine.topology import Cpu, Topology

Role = Literal["router", "attention", "expert", "cache"]
Process = tuple[int, float]  # its id, and when it started
HOST_WORKER_PREFIX = "host-expert-"
GPU_CORES = 2  # for a GPU's attention worker: its engine, and the router and Ray beside it


class Member(BaseModel):
    """One named deployment. An expert worker holds slice `index` of `count` of every expert."""

    model_config = ConfigDict(frozen=True)

    role: Role
    index: int = 0
    count: int = 1
    build: str | None = None  # tells a deployment's replicas from those of the one it replaces
    hosted: bool = False  # it belongs to an expert host, which holds only some experts
    app: str | None = None  # that host's application, as others see it
    cpus: tuple[int, ...] = ()  # one compute thread on each
    memory_nodes: tuple[int, ...] = ()  # it is bound to one, or spreads its pages over several

    @property
    def numa_node(self) -> int | None:
        return self.memory_nodes[0] if len(self.memory_nodes) == 1 else None

    @property
    def name(self) -> str:
        own = f"{self.role}-{self.index}" if self.role in ("attention", "expert") else self.role
        return f"{self.app}/{own}" if self.app else own

    @property
    def deployment(self) -> str:
        return f"{HOST_WORKER_PREFIX}{self.index}" if self.hosted else self.name


class Placement(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = 1
    members: tuple[Member, ...]
    predecessors: tuple[Process, ...] = ()  # the workers that must end before these load

    def of(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def member(self, deployment: str) -> Member:
        return next(member for member in self.members if member.deployment == deployment)

    def shares_cores(self, member: Member) -> bool:
        """Whether an expert worker needs the cores on which this worker would wait for it."""
        return any(set(expert.cpus) & set(member.cpus) for expert in self.of("expert"))

    def built(self) -> "Placement":
        build = {"build": secrets.token_hex(8)}
        return Placement(members=tuple(each.model_copy(update=build) for each in self.members))

    def on(self, topology: Topology) -> "Placement":
        """The same members on a host with other CPUs, as when a pod has been replaced."""
        cpus = {cpu for member in self.members for cpu in member.cpus}
        if cpus <= {cpu.id for cpu in topology.cpus}:
            return self
        attention, experts = self.of("attention"), self.of("expert")
        apart = bool(attention and experts and not self.shares_cores(attention[0]))
        fresh = place(
            topology,
            threads=len(cpus),
            attention_workers=len(attention),
            expert_workers=len(experts),
            gpu_nodes=[member.numa_node for member in attention] if apart else (),
        )
        moved = {
            (s.role, s.index): {"cpus": s.cpus, "memory_nodes": s.memory_nodes}
            for s in fresh.members
        }
        members = (
            member.model_copy(update=moved[member.role, member.index]) for member in self.members
        )
        return Placement(version=self.version, members=tuple(members))


def place(
    topology: Topology,
    *,
    threads: int,
    attention_workers: int = 1,
    expert_workers: int | None = None,
    cache: bool = True,
    gpu_nodes: Sequence[int | None] = (),
    is_even: Callable[[int], bool] = lambda _: True,
) -> Placement:
    """On the CPU, attention and experts take turns, so each role divides all the cores.

    With a GPU they work at once, so attention keeps a few cores to itself if there are enough.
    `gpu_nodes` has the node of each one's GPU, if known. `is_even` judges a count of slices.
    """
    cpus = topology.pick(threads)
    is_numa = len({cpu.node for cpu in cpus}) > 1
    if expert_workers is None:
        expert_workers = _default_count(cpus, is_even)
    attention = _shares(cpus, attention_workers)
    if gpu_nodes and expert_workers and len(cpus) >= 4 * GPU_CORES * attention_workers:
        attention = []
        for node in gpu_nodes:
            attention.append(own := _beside(node, cpus))
            cpus = [cpu for cpu in cpus if cpu not in own]

    def workers(role: Role, shares: list[Sequence[Cpu]]) -> list[Member]:
        return [
            Member(
                role=role,
                index=index,
                count=len(shares),
                cpus=tuple(cpu.id for cpu in share),
                # With cores on one node only, the model may still need the memory of the others.
                memory_nodes=_memory_nodes(share, topology) if is_numa else (),
            )
            for index, share in enumerate(shares)
        ]

    members = [Member(role="router"), *workers("attention", attention)]
    members += workers("expert", _shares(cpus, expert_workers))
    if cache:
        members.append(Member(role="cache"))
    return Placement(members=tuple(members))


def _default_count(cpus: Sequence[Cpu], is_even: Callable[[int], bool]) -> int:
    """One for each node. If the experts are too narrow for that, nodes of a socket join up."""
    nodes, sockets = len({cpu.node for cpu in cpus}), len({cpu.socket for cpu in cpus})
    counts = [count for count in range(nodes, 0, -1) if not (nodes % count or count % sockets)]
    return next(filter(is_even, counts), counts[-1] if counts else nodes)


def _beside(node: int | None, cpus: Sequence[Cpu]) -> list[Cpu]:
    """A GPU's cores: from its node, or else from its socket, wherever most are left."""
    sockets = {cpu.socket for cpu in cpus if cpu.node == node}
    near = [cpu for cpu in cpus if cpu.node == node]
    if len(near) < 4 * GPU_CORES:
        near = [cpu for cpu in cpus if cpu.socket in sockets]
    if len(near) < 2 * GPU_CORES:
        near = list(cpus)
    rest = Topology(tuple(near)).pick(len(near) - GPU_CORES)
    return [cpu for cpu in near if cpu not in rest]


def _shares(cpus: Sequence[Cpu], count: int) -> list[Sequence[Cpu]]:
    """Whole nodes, or equal parts of each, where the count allows."""
    if not count:
        return []
    nodes = dict.fromkeys(cpu.node for cpu in cpus)
    by_node = [[cpu for cpu in cpus if cpu.node == node] for node in nodes]
    if count % len(nodes) == 0:
        return [share for local in by_node for share in _divide(local, count // len(nodes))]
    if len(nodes) % count == 0:
        size = len(nodes) // count
        return [list(chain(*by_node[at : at + size])) for at in range(0, len(nodes), size)]
    return _divide(cpus, count)


def _divide(cpus: Sequence[Cpu], count: int) -> list[Sequence[Cpu]]:
    """With more workers than CPUs, neighbours share one."""
    starts = [index * len(cpus) // count for index in range(count)]
    ends = [*starts[1:], len(cpus)]
    return [cpus[start : max(end, start + 1)] for start, end in zip(starts, ends, strict=False)]


def _memory_nodes(cpus: Sequence[Cpu], topology: Topology) -> tuple[int, ...]:
    return tuple(sorted({cpu.node for cpu in cpus} & topology.memory_nodes))
