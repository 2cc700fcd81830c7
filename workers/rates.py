"""The token rates that a machine's bandwidth and arithmetic allow. They are ceilings."""

from dataclasses import dataclass

from moeray.kernels.matrix import packed_bytes
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.models.spec import LatentAttention
from moeray.workers.models.weights import Quantize, packed_format
from moeray.workers.plan import Plan, page_bytes


@dataclass(frozen=True)
class Speeds:
    """In bytes and operations per second."""

    memory: float
    cpu: float
    gpu_memory: float
    gpu: float
    pcie: float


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
        kv_bytes = depth * page_bytes(self._spec, plan.capacity.kv_dtype) / PAGE_TOKENS
        if not isinstance(plan, GpuPlan):
            weights = (self._dense_bytes + self._expert_bytes * self._used) / speeds.memory
            attention = max(kv_bytes / speeds.memory, self._attention(depth) / speeds.cpu)
            return Rate({"RAM bandwidth": weights, "attention": attention})
        own = self._dense_bytes + plan.shelf_bytes * self._used
        return Rate(
            {
                "RAM bandwidth": (self._expert_bytes - plan.shelf_bytes)
                * self._used
                / speeds.memory,
                "GPU bandwidth": own / speeds.gpu_memory,
                "attention": max(kv_bytes / speeds.gpu_memory, self._attention(depth) / speeds.gpu),
            }
        )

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
        if not isinstance(plan, GpuPlan):
            products = self._dense_operations + self._expert_operations
            return Rate(
                {"CPU arithmetic": products / speeds.cpu, "attention": attention / speeds.cpu}
            )
        cold = 1 - plan.shelf_bytes / max(self._expert_bytes, 1)
        streamed = max(
            (self._expert_bytes * cold / step / speeds.pcie, "PCIe"),
            (self._expert_operations / speeds.gpu, "experts on the GPU"),
        )
        relayed = (self._expert_operations * cold / speeds.cpu, "CPU arithmetic")
        seconds, cause = min(streamed, relayed) if cold else streamed
        return Rate(
            {
                cause: seconds,
                "GPU arithmetic": self._dense_operations / speeds.gpu,
                "attention": attention / speeds.gpu,
            }
        )

    def _attention(self, depth: int) -> int:
        """One token's operations."""
        attention = self._spec.attention
        dims = 2 * attention.query_dims
        if isinstance(attention, LatentAttention):
            dims = attention.cached_dims + attention.kv_rank
        return 2 * self._spec.layers * depth * attention.heads * dims
