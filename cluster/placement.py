"""The versioned table that tells each worker where it runs and what it holds."""

import secrets
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

from moeray.workers.machine.topology import Cpu, Topology

Role = Literal["router", "attention", "expert", "cache"]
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
    numa_node: int | None = None  # whose memory it is bound to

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
            gpu=apart,
        )
        moved = {
            (s.role, s.index): {"cpus": s.cpus, "numa_node": s.numa_node} for s in fresh.members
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
    gpu: bool = False,
) -> Placement:
    """On the CPU, attention and experts take turns, so each role divides all the cores.

    With a GPU they work at once, so attention keeps a few cores to itself if there are enough.
    """
    cpus = attention_cpus = topology.pick(threads)
    if expert_workers is None:
        expert_workers = len({cpu.node for cpu in cpus})
    if gpu and expert_workers and len(cpus) >= 4 * (own := GPU_CORES * attention_workers):
        rest = Topology(tuple(cpus)).pick(len(cpus) - own)
        cpus, attention_cpus = rest, [cpu for cpu in cpus if cpu not in rest]
    members = [Member(role="router")]
    members += _place_workers("attention", attention_workers, attention_cpus, topology)
    members += _place_workers("expert", expert_workers, cpus, topology)
    if cache:
        members.append(Member(role="cache"))
    return Placement(members=tuple(members))


def _place_workers(role: Role, count: int, cpus: Sequence[Cpu], topology: Topology) -> list[Member]:
    if not count:
        return []
    nodes = sorted({cpu.node for cpu in cpus})
    if count % len(nodes):
        shares = _divide(cpus, count)
    else:
        by_node = [[cpu for cpu in cpus if cpu.node == node] for node in nodes]
        shares = [share for local in by_node for share in _divide(local, count // len(nodes))]
    return [
        Member(
            role=role,
            index=index,
            count=count,
            cpus=tuple(cpu.id for cpu in share),
            # With cores on one node only, the model may still need the memory of the others.
            numa_node=_home_node(share, topology) if len(nodes) > 1 else None,
        )
        for index, share in enumerate(shares)
    ]


def _divide(cpus: Sequence[Cpu], count: int) -> list[Sequence[Cpu]]:
    """With more workers than CPUs, neighbours share one."""
    starts = [index * len(cpus) // count for index in range(count)]
    ends = [*starts[1:], len(cpus)]
    return [cpus[start : max(end, start + 1)] for start, end in zip(starts, ends, strict=False)]


def _home_node(cpus: Sequence[Cpu], topology: Topology) -> int | None:
    node, *others = {cpu.node for cpu in cpus}
    return node if not others and node in topology.memory_nodes else None
