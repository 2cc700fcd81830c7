"""The token rates that a machine's bandwidth and arithmetic allow. They are ceilings."""

from dataclasses import dataclass
from math import comb

from moeray.kernels.kv import row_bytes
from moeray.kernels.matrix import packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.models.spec import LatentAttention
from moeray.workers.models.weights import Quantize, packed_format
from moeray.workers.plan import Plan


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

    def __init__(
        self, checkpoint: Checkpoint, quantize: Quantize, plan: Plan, speeds: Speeds
    ) -> None:
        self._plan, self._speeds = plan, speeds
        self._spec = spec = checkpoint.spec
        self._used = spec.routing.active / max(spec.routing.experts, 1)
        self._dense_bytes = self._expert_bytes = 0
        self._dense_operations = self._expert_operations = 0.0
        for name, tensor in checkpoint.tensors.items():
            if tensor.rows == 1 or name == "token_embd":
                continue
            format = packed_format(name, tensor.format, quantize)
            nbytes = packed_bytes(format, tensor.rows, tensor.columns)
            if "_exps." in name:
                self._expert_bytes += nbytes
                self._expert_operations += 2 * tensor.rows * tensor.columns * self._used
            else:
                self._dense_bytes += nbytes
                # Of a prompt, only the last token goes through the head.
                self._dense_operations += 2 * tensor.rows * tensor.columns * (name != "output")

    def decode(self, depth: int) -> Rate:
        """One stream, with `depth` tokens before it."""
        plan, speeds = self._plan, self._speeds
        kv_bytes = self._kv_bytes(depth)
        own, memory, arithmetic, shelved = "RAM bandwidth", speeds.memory, speeds.cpu, 0
        if isinstance(plan, GpuPlan):
            own, memory, arithmetic = "GPU bandwidth", speeds.gpu_memory, speeds.gpu
            shelved = plan.shelf_bytes
        cold = (self._expert_bytes - shelved) * self._used
        experts = cold / self._at_hosts(speeds.memory, reading=True)
        rest = (self._dense_bytes + shelved * self._used) / memory
        attention = max(kv_bytes / memory, self._attention(depth) / arithmetic)
        if (routing := self._spec.routing).deferred and (isinstance(plan, GpuPlan) or speeds.hosts):
            experts -= min(experts * routing.deferred / routing.active, rest + attention)
        seconds = {"RAM bandwidth": experts, "attention": attention}
        seconds[own] = seconds.get(own, 0) + rest
        return Rate(seconds | self._network())

    def cpu_streams(self, depth: int, streams: int) -> Rate:
        """Several streams in all, which read the weights that they share once a step."""
        speeds = self._speeds
        touched = 1 - (1 - self._used) ** streams
        reading = (self._dense_bytes + self._expert_bytes * touched) / streams / speeds.memory
        products = (self._dense_operations + self._expert_operations) / speeds.cpu
        seconds, cause = max((reading, "RAM bandwidth"), (products, "CPU arithmetic"))
        return Rate({cause: seconds, "attention": self.decode(depth).seconds["attention"]})

    def prefill(self, depth: int) -> Rate:
        """Full steps, with `depth` tokens before them."""
        plan, speeds = self._plan, self._speeds
        step = plan.capacity.step_tokens
        attention = self._attention(depth + step // 2)
        relayed = self._expert_operations / self._at_hosts(speeds.cpu)
        if not isinstance(plan, GpuPlan):
            products = self._dense_operations / speeds.cpu + relayed
            seconds = {"CPU arithmetic": products, "attention": attention / speeds.cpu}
            return Rate(seconds | self._network())
        cold = 1 - plan.shelf_bytes / max(self._expert_bytes, 1)
        passes = 2 if self._spec.routing.deferred else 1
        streamed = max(
            (passes * self._expert_bytes * cold / step / speeds.pcie, "PCIe"),
            (self._expert_operations / speeds.gpu, "experts on the GPU"),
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
        layers = plan.host_layers if isinstance(plan, GpuPlan) else spec.expert_layers
        return {"the network": len(layers) * asked * 2 * 4 * spec.hidden / hosts.network}

    def _gpu_prefill_attention(self, depth: int, step: int) -> float:
        """One token's operations. A step of MLA expands every key once."""
        attention, middle = self._spec.attention, depth + step // 2
        if not isinstance(attention, LatentAttention) or attention.indexer:
            return self._attention(middle)
        expanding = (
            (depth + step) * attention.kv_rank * (attention.nope_dims + attention.value_dims)
        )
        products = middle * (attention.query_dims + attention.value_dims) + expanding / step
        return 2 * self._spec.layers * attention.heads * products

    def _attention(self, depth: int) -> int:
        """One token's operations."""
        attention, scoring = self._spec.attention, 0
        dims = 2 * attention.query_dims
        if isinstance(attention, LatentAttention):
            dims = attention.latent_dims + attention.kv_rank
        if (indexer := self._spec.indexer) and depth > indexer.top:
            depth, scoring = indexer.top, len(indexer.layers) * depth * indexer.heads * indexer.dims
        return 2 * (self._spec.layers * depth * attention.heads * dims + scoring)

    def _kv_bytes(self, depth: int) -> int:
        """That one token reads."""
        spec, dtype = self._spec, self._plan.capacity.kv_dtype
        row = row_bytes(spec.attention.cached_dims, dtype)
        if not (indexer := spec.indexer):
            return spec.layers * depth * row
        key = row_bytes(indexer.dims, dtype)
        return (
            spec.layers * min(depth, indexer.top) * (row - key) + len(indexer.layers) * depth * key
        )
