"""The versioned table that tells each worker where it runs and what it holds."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

from moeray.workers.topology import Cpu, Topology

Role = Literal["router", "attention", "expert", "cache"]


class Seat(BaseModel):
    """One named deployment. An expert worker holds slice `index` of `count` of every expert."""

    model_config = ConfigDict(frozen=True)

    role: Role
    index: int = 0
    count: int = 1
    host: str | None = None  # a Ray node's address; None is any node
    cpus: tuple[int, ...] = ()  # one compute thread on each
    numa_node: int | None = None  # whose memory it is bound to

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}" if self.role in ("attention", "expert") else self.role


class Placement(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = 1
    seats: tuple[Seat, ...]

    def of(self, role: Role) -> list[Seat]:
        return [seat for seat in self.seats if seat.role == role]

    def seat(self, name: str) -> Seat:
        return next(seat for seat in self.seats if seat.name == name)

    def shares_cores(self, seat: Seat) -> bool:
        """Whether an expert worker needs the cores on which this worker would wait for it."""
        return any(
            expert.host == seat.host and set(expert.cpus) & set(seat.cpus)
            for expert in self.of("expert")
        )

    def on_host(self, host: str) -> "Placement":
        seats = tuple(seat.model_copy(update={"host": host}) for seat in self.seats)
        return Placement(version=self.version, seats=seats)


def place(
    topology: Topology,
    *,
    threads: int,
    attention_workers: int = 1,
    expert_workers: int | None = None,
    cache: bool = True,
) -> Placement:
    """Attention and experts take turns, so each role divides all the cores among its workers."""
    cpus = topology.pick(threads)
    if expert_workers is None:
        expert_workers = len({cpu.node for cpu in cpus})
    seats = [Seat(role="router")]
    seats += _seat_workers("attention", attention_workers, cpus, topology)
    seats += _seat_workers("expert", expert_workers, cpus, topology)
    if cache:
        seats.append(Seat(role="cache"))
    return Placement(seats=tuple(seats))


def _seat_workers(role: Role, count: int, cpus: Sequence[Cpu], topology: Topology) -> list[Seat]:
    nodes = sorted({cpu.node for cpu in cpus})
    if count % len(nodes):
        shares = _divide(cpus, count)
    else:
        by_node = [[cpu for cpu in cpus if cpu.node == node] for node in nodes]
        shares = [share for local in by_node for share in _divide(local, count // len(nodes))]
    return [
        Seat(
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
