"""The token rates that a machine's bandwidth and arithmetic allow. They are ceilings."""

from dataclasses import dataclass
from math import comb

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.planning.demands import Demands
from moeray.workers.planning.plan import Plan


@dataclass(frozen=True)
class Hosts:
    """Expert hosts, each with the arithmetic of the attention worker's host."""

    shares: tuple[tuple[int, float], ...]  # each one's count of experts, and its memory's speed
    network: float


@dataclass(frozen=True)
class Speeds:
    """In bytes and operations per second."""

    memory: float
    cpu: float
    gpu_memory: float
    gpu: float
    pcie: float
    hosts: Hosts | None = None


@dataclass(frozen=True)
class Rate:
    seconds: dict[str, float]  # per token, by what is waited for

    @property
    def tokens_per_second(self) -> float:
        return 1 / sum(self.seconds.values())

    @property
    def bound(self) -> str:
        return max(self.seconds, key=lambda cause: self.seconds[cause])


class Rates:
    """Routing is taken to be even, which is the worst case for hot experts."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, speeds: Speeds) -> None:
        self._plan, self._speeds = plan, speeds
        self._spec = checkpoint.spec
        self._needs = needs = Demands(checkpoint, plan.quantize, plan.capacity.kv_dtype)
        self._experts = needs.experts
        self._dense_bytes = needs.others.nbytes + needs.head.nbytes
        # Of a prompt, only the last token goes through the head.
        self._dense_operations = needs.others.operations

    def decode(self, depth: int) -> Rate:
        """One stream, with `depth` tokens before it."""
        plan, speeds = self._plan, self._speeds
        kv_bytes, used = self._needs.state_bytes(depth), self._needs.touched(1)
        own, memory, arithmetic, resident = "RAM bandwidth", speeds.memory, speeds.cpu, 0
        if plan.cards:
            own, memory, arithmetic = "GPU bandwidth", speeds.gpu_memory, speeds.gpu
            resident = plan.resident_expert_bytes
        cold = (self._experts.nbytes - resident) * used
        experts = cold / self._at_hosts(speeds.memory, reading=True)
        rest = (self._dense_bytes + resident * used) / memory
        attention = max(kv_bytes / memory, self._needs.attention_operations(depth) / arithmetic)
        if (routing := self._spec.routing).deferred and (plan.cards or speeds.hosts):
            experts -= min(experts * routing.deferred / routing.active, rest + attention)
        seconds = {"RAM bandwidth": experts, "attention": attention}
        seconds[own] = seconds.get(own, 0) + rest
        return Rate(seconds | self._network())

    def cpu_streams(self, depth: int, streams: int) -> Rate:
        """Several streams in all, which read the weights that they share once a step."""
        speeds = self._speeds
        touched = self._needs.touched(streams)
        reading = (self._dense_bytes + self._experts.nbytes * touched) / streams / speeds.memory
        products = (self._dense_operations + self._experts.operations) / speeds.cpu
        seconds, cause = max((reading, "RAM bandwidth"), (products, "CPU arithmetic"))
        return Rate({cause: seconds, "attention": self.decode(depth).seconds["attention"]})

    def prefill(self, depth: int) -> Rate:
        """Full steps, with `depth` tokens before them."""
        plan, speeds = self._plan, self._speeds
        step = plan.capacity.step_tokens
        attention = self._needs.attention_operations(depth + step // 2)
        relayed = self._experts.operations / self._at_hosts(speeds.cpu)
        if not plan.cards:
            products = self._dense_operations / speeds.cpu + relayed
            seconds = {"CPU arithmetic": products, "attention": attention / speeds.cpu}
            return Rate(seconds | self._network())
        cold = 1 - plan.resident_expert_bytes / max(self._experts.nbytes, 1)
        passes = 2 if self._spec.routing.deferred else 1
        streamed = max(
            (passes * self._experts.nbytes * cold / step / speeds.pcie, "PCIe"),
            (self._experts.operations / speeds.gpu, "experts on the GPU"),
        )
        ways = [(relayed * cold, "CPU arithmetic")] * bool(cold)
        fastest, cause = min(ways if ways and speeds.hosts else [*ways, streamed])
        seconds = {
            cause: fastest,
            "GPU arithmetic": self._dense_operations / speeds.gpu,
            "attention": self._gpu_prefill_attention(depth, step) / speeds.gpu,
        }
        return Rate(seconds | self._network())

    def _at_hosts(self, speed: float, reading: bool = False) -> float:
        """Of all the experts' hosts together: the one that takes longest sets it."""
        if not (hosts := self._speeds.hosts):
            return speed
        experts = self._spec.routing.experts
        return min((own if reading else speed) * experts / n for n, own in hosts.shares if n)

    def _network(self) -> dict[str, float]:
        """A token goes in float32 to each host that has one of its experts, and comes back."""
        spec, plan = self._spec, self._plan
        if not (hosts := self._speeds.hosts):
            return {}
        experts, active = spec.routing.experts, spec.routing.active
        asked = sum(1 - comb(experts - n, active) / comb(experts, active) for n, _ in hosts.shares)
        layers = plan.host_layers(spec)
        return {"the network": len(layers) * asked * 2 * 4 * spec.hidden / hosts.network}

    def _gpu_prefill_attention(self, depth: int, step: int) -> float:
        """One token's operations. A step of dense MLA expands every key once."""
        needs = self._needs
        expanding = needs.expanding_operations(depth + step)
        return needs.attention_operations(depth + step // 2, expanded=True) + expanding / step
