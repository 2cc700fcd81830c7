"""What an expert host can decide, or refuse, on its own machine before any weight loads."""

from dataclasses import dataclass
from functools import partial

from moeray.cluster.hosts.identity import experts_identity
from moeray.cluster.placement import Placement, place
from moeray.cluster.planning.conflicts import require_isa
from moeray.cluster.planning.preflight import advice
from moeray.cluster.settings import HostSettings
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.experts.shard import expert_bytes
from moeray.workers.experts.slices import is_even
from moeray.workers.machine.memory import node_memory, total_bytes
from moeray.workers.machine.topology import discover

USABLE_SHARE = 0.85  # of the memory; the rest is for the system, Ray and buffers


@dataclass(frozen=True)
class Survey:
    checkpoint: Checkpoint
    placement: Placement
    identity: str
    room: int  # whole experts
    notices: tuple[str, ...]


def survey(settings: HostSettings) -> Survey:
    require_isa(settings.isa)
    mtp = settings.speculate == "mtp"
    checkpoint, _ = open_checkpoint(
        resolve(settings.model, mtp=mtp, images=False), mtp, images=False
    )
    checkpoint = Trades(settings.experts_per_token).apply(checkpoint)
    topology = discover()
    threads = settings.threads or topology.default_threads
    even = partial(is_even, checkpoint)
    members = place(
        topology, threads=threads, expert_workers=settings.expert_workers, is_even=even
    ).of("expert")
    memory, nodes = settings.memory or USABLE_SHARE * total_bytes(), node_memory()
    for node in {member.numa_node for member in members if member.numa_node in nodes}:
        portion = sum(member.numa_node == node for member in members) / len(members)
        memory = min(memory, USABLE_SHARE * nodes[node].total / portion)
    placement = Placement(
        members=tuple(member.model_copy(update={"hosted": True}) for member in members)
    )
    return Survey(
        checkpoint,
        placement,
        experts_identity(checkpoint, settings.quantize),
        int(memory // expert_bytes(checkpoint, settings.quantize)),
        tuple(advice(placement)),
    )
