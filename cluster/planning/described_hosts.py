"""Machines that `moeray plan` is told about, and cannot look at."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ByteSize, Field

from moeray.cluster.hosts.assignment import Room, assign
from moeray.cluster.planning.config import ServerConfig
from moeray.cluster.planning.survey import USABLE_SHARE
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import expert_bytes
from moeray.workers.machine.topology import Cpu, Topology


def topology_of(cores: int, nodes: int) -> Topology:
    """An even number of nodes is taken to lie on two sockets."""
    sockets = 1 if nodes % 2 else 2
    cpus = tuple(Cpu(at, at * nodes // cores, 0, at * sockets // cores) for at in range(cores))
    return Topology(cpus, frozenset(range(nodes)))


class ExpertHost(BaseModel):
    memory: ByteSize = Field(gt=0)
    nodes: int = Field(default=1, ge=1, le=64)
    bandwidth: float = Field(default=200, gt=0, allow_inf_nan=False)  # GB/s

    @classmethod
    def parse(cls, text: str) -> "ExpertHost":
        return cls.model_validate(dict(zip(cls.model_fields, text.split(":", 2), strict=False)))


@dataclass(frozen=True)
class Share:
    host: ExpertHost
    experts: int  # of each layer
    node_bytes: tuple[int, ...]


def shares_of(config: ServerConfig, hosts: Sequence[ExpertHost]) -> list[Share]:
    """As the coordinator would assign them, without replicas."""
    checkpoint, quantize = config.checkpoint, config.settings.quantize
    each = expert_bytes(checkpoint, quantize)
    rooms = {
        f"{index:04}": Room(int(USABLE_SHARE * host.memory // each), host.bandwidth)
        for index, host in enumerate(hosts)
    }
    shares = []
    for host, held in zip(
        hosts, assign(checkpoint.spec.routing.experts, rooms, {}).values(), strict=True
    ):
        slices = range(host.nodes)
        sizes = (
            ShardSlice(checkpoint, at, host.nodes, quantize).nbytes(experts=held) for at in slices
        )
        shares.append(Share(host, len(held), tuple(sizes)))
    return shares
