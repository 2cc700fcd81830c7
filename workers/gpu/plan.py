"""What goes into a GPU's memory and its host's, and whether it fits. Reads no weights."""

import math
from dataclasses import dataclass, replace

from moeray.kernels.gpu.limits import ATTENTION_BYTES, GRAPH_TOKENS, WRAPPER_BYTES
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.errors import UserError
from moeray.workers.expert_shard import shard_bytes
from moeray.workers.gpu.packed import PackedExpert
from moeray.workers.host_memory import available_bytes
from moeray.workers.models.spec import LatentAttention
from moeray.workers.models.step import Capacity
from moeray.workers.models.weights import Quantize, resident_bytes
from moeray.workers.plan import GB, MIN_CONTEXT, MIN_POOL_TOKENS, Plan, buffer_bytes, page_bytes

STEP_TOKENS = (8192, 4096, 2048, 1024, 512)  # streaming costs the same for any of them
RELAY_TOKENS = 1024
RING_SLOTS = 4
RING_SLOT_BYTES = 200 << 20
RING_HEADER_BYTES = 4096  # a group's expert ids
CUDA_BYTES = 800 << 20  # on the GPU: the context, kernels, graphs and small temporaries
TORCH_BYTES = 2 * GB  # on the host


@dataclass(frozen=True)
class GpuPlan(Plan):
    """The fields of `Plan` describe the host. The others are the same for each GPU."""

    gpu_bytes: int  # what may be used
    weight_bytes: int
    pool_bytes: int
    buffer_bytes: int
    scratch_bytes: int
    slot_bytes: int  # of the ring
    packed: dict[int, PackedExpert]  # by layer
    places: dict[int, int]  # how many experts of each layer are on the GPU, if any
    host_layers: tuple[int, ...]  # those that the expert workers hold

    @property
    def shelf_bytes(self) -> int:
        return sum(count * self.packed[layer].nbytes for layer, count in self.places.items())

    @property
    def tensor_bytes(self) -> int:
        working = self.buffer_bytes + self.scratch_bytes + RING_SLOTS * self.slot_bytes
        attention = ATTENTION_BYTES + (GRAPH_TOKENS + 1) * WRAPPER_BYTES
        return self.weight_bytes + self.pool_bytes + self.shelf_bytes + working + attention

    @property
    def spare_bytes(self) -> int:
        return self.gpu_bytes - self.tensor_bytes - CUDA_BYTES


def plan_gpu(
    checkpoint: Checkpoint,
    gpu_bytes: int,
    *,
    quantize: Quantize = None,
    max_context: int | None = None,
    gpu_layers: int = 0,
    hot_experts: int | None = None,
    expert_workers: int | None = 1,
    attention_workers: int = 1,
    available: int | None = None,
) -> GpuPlan:
    """Memory goes to the context first, then to longer steps, then to hot experts and more KV.

    The experts of the last `gpu_layers` layers are on the GPU only. `hot_experts` is per layer.
    """
    spec = checkpoint.spec
    for flag, value, most in (
        ("--max-context", max_context, spec.max_context),
        ("--gpu-layers", gpu_layers, len(spec.expert_layers)),
        ("--hot-experts", hot_experts, spec.routing.experts),
    ):
        if value is not None and value > most:
            raise UserError(f"{flag} is {value}, but this model allows at most {most}.")
    sizer = _Sizer(checkpoint, gpu_bytes, quantize, expert_workers, attention_workers)
    context = max_context or min(MIN_CONTEXT, spec.max_context)
    least = sizer.plan(context, STEP_TOKENS[-1], gpu_layers, hot_experts or 0)
    if least.spare_bytes < 0:
        raise UserError(sizer.shortfall(least, gpu_layers, hot_experts or 0))

    if max_context is None:
        usual = sizer.plan(context, STEP_TOKENS[2], gpu_layers, hot_experts or 0)
        context = min(spec.max_context, max(context, sizer.longest_context(usual)))
    steps = [step for step in STEP_TOKENS if step <= max(context, STEP_TOKENS[-1])]
    plans = (sizer.plan(context, step, gpu_layers, hot_experts or 0) for step in steps)
    plan = next(plan for plan in plans if plan.spare_bytes >= 0)

    page, pages = page_bytes(spec), plan.capacity.pages
    wanted = max(2 * context, MIN_POOL_TOKENS) // PAGE_TOKENS
    pages = min(wanted, pages + plan.spare_bytes // 2 // page)
    plan = replace(plan, capacity=replace(plan.capacity, pages=pages), pool_bytes=pages * page)
    if hot_experts is None and plan.host_layers:
        each = plan.spare_bytes // sum(plan.packed[layer].nbytes for layer in plan.host_layers)
        plan = replace(plan, places=sizer.places(gpu_layers, min(each, spec.routing.experts)))

    available = available_bytes() if available is None else available
    if plan.total_bytes > available:
        raise UserError(sizer.host_shortfall(plan, available))
    return plan


class _Sizer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        gpu_bytes: int,
        quantize: Quantize,
        expert_workers: int | None,
        attention_workers: int,
    ) -> None:
        self._checkpoint, self._spec = checkpoint, checkpoint.spec
        self._gpu_bytes, self._quantize = gpu_bytes, quantize
        self._expert_workers, self._attention_workers = expert_workers, attention_workers
        self._packed = {
            layer: PackedExpert.of(checkpoint, layer, quantize)
            for layer in self._spec.expert_layers
        }
        self._weight_bytes = _weight_bytes(checkpoint, quantize)
        self._shards: dict[tuple[int, ...], tuple[int, ...]] = {}

    def plan(self, context: int, step: int, gpu_layers: int, hot: int) -> GpuPlan:
        """With a pool that holds one context."""
        spec = self._spec
        capacity = Capacity(math.ceil(context / PAGE_TOKENS), context, step)
        host_layers = tuple(spec.expert_layers[: len(spec.expert_layers) - gpu_layers])
        largest = max((self._packed[layer].nbytes for layer in host_layers), default=0)
        group = min(max(RING_SLOT_BYTES, largest), largest * spec.routing.experts)
        slot_bytes = RING_HEADER_BYTES + group
        relay_bytes = 3 * 4 * RELAY_TOKENS * spec.hidden
        return GpuPlan(
            capacity,
            attention_workers=self._attention_workers,
            attention_bytes=TORCH_BYTES + RING_SLOTS * slot_bytes + relay_bytes,
            kv_bytes=0,
            expert_bytes=self._expert_bytes(host_layers),
            gpu_bytes=self._gpu_bytes,
            weight_bytes=self._weight_bytes,
            pool_bytes=capacity.pages * page_bytes(spec),
            buffer_bytes=buffer_bytes(spec, replace(capacity, context=spec.max_context)),
            scratch_bytes=self._scratch_bytes(step),
            slot_bytes=slot_bytes,
            packed=self._packed,
            places=self.places(gpu_layers, hot),
            host_layers=host_layers,
        )

    def places(self, gpu_layers: int, hot: int) -> dict[int, int]:
        spec = self._spec
        counts = {
            layer: spec.routing.experts if layer >= spec.layers - gpu_layers else hot
            for layer in spec.expert_layers
        }
        return {layer: count for layer, count in counts.items() if count}

    def longest_context(self, plan: GpuPlan) -> int:
        pages = plan.capacity.pages + plan.spare_bytes // page_bytes(self._spec)
        return pages * PAGE_TOKENS // 1024 * 1024

    def shortfall(self, plan: GpuPlan, gpu_layers: int, hot: int) -> str:
        context, step = plan.capacity.context, plan.capacity.step_tokens

        def fits(layers: int, hot: int) -> bool:
            return self.plan(context, step, layers, hot).spare_bytes >= 0

        def fits_as(choice: Quantize) -> bool:
            other = _Sizer(self._checkpoint, self._gpu_bytes, choice, 1, 1)
            return other.plan(context, step, gpu_layers, hot).spare_bytes >= 0

        shorter = self.longest_context(plan)
        remedies = [
            *[f"--max-context {shorter}"] * (shorter > 0),
            *[f"--gpu-layers {n}" for n in range(gpu_layers) if fits(n, hot)][-1:],
            *[f"--hot-experts {n}" for n in range(hot) if fits(gpu_layers, n)][-1:],
            *[f"--quantize {choice}" for choice in ("q8", "q4") if fits_as(choice)],
        ]
        needed = plan.gpu_bytes - plan.spare_bytes
        rest = needed - plan.weight_bytes - plan.shelf_bytes - plan.pool_bytes
        return (
            f"The model needs {needed / GB:.1f} GB on the GPU, but {plan.gpu_bytes / GB:.1f} GB is "
            f"available: {plan.weight_bytes / GB:.1f} for weights, {plan.shelf_bytes / GB:.1f} for "
            f"routed experts, {plan.pool_bytes / GB:.1f} for the KV cache of {context} tokens and "
            f"{rest / GB:.1f} for buffers and CUDA. "
        ) + (
            f"It fits with {' or '.join(remedies)}."
            if remedies
            else "Free the GPU, lower several settings, choose a smaller file or use --device cpu."
        )

    def host_shortfall(self, plan: GpuPlan, available: int) -> str:
        context, remedy = plan.capacity.context, "Free some memory, or choose a smaller file."
        for layers in range(len(plan.packed) - len(plan.host_layers) + 1, len(plan.packed) + 1):
            other = self.plan(context, STEP_TOKENS[-1], layers, 0)
            if other.spare_bytes < 0:
                break
            if other.total_bytes <= available:
                remedy = f"It fits with --gpu-layers {layers} --hot-experts 0."
                break
        return (
            f"The model needs {plan.total_bytes / GB:.1f} GB of the host's memory, but "
            f"{available / GB:.1f} GB is available: {sum(plan.expert_bytes) / GB:.1f} for routed "
            f"experts, and the rest for Ray, torch and the staging ring. {remedy}"
        )

    def _expert_bytes(self, layers: tuple[int, ...]) -> tuple[int, ...]:
        if layers not in self._shards:
            count = 0 if self._expert_workers is None else self._expert_workers or 1
            self._shards[layers] = tuple(
                shard_bytes(self._checkpoint, index, count, self._quantize, layers)
                for index in range(count)
            )
        return self._shards[layers] * (1 if self._expert_workers else self._attention_workers)

    def _scratch_bytes(self, step: int) -> int:
        """The most that one operation takes from `Scratch`, in bfloat16."""
        spec, attention, tensors = self._spec, self._spec.attention, self._checkpoint.tensors
        heads = 2 * attention.query_dims
        if isinstance(attention, LatentAttention):
            heads = attention.cached_dims + attention.kv_rank
        mlp = max((t.columns for name, t in tensors.items() if name.endswith("down")), default=0)
        expert = max((packed.width for packed in self._packed.values()), default=0)
        inner = max(mlp, spec.routing.active * (expert + spec.hidden))
        return 2 * (step + 1) * max(attention.heads * heads, spec.hidden + inner)


def _weight_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """The GPU always absorbs MLA's up-projections, and so leaves out their expanding form."""
    spec, attention = checkpoint.spec, checkpoint.spec.attention
    unused = 0
    if isinstance(attention, LatentAttention):
        rows = attention.heads * (attention.nope_dims + attention.value_dims)
        unused = spec.layers * rows * attention.kv_rank * 2
    return resident_bytes(checkpoint, quantize) - unused
