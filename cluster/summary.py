"""A blueprint in a few lines."""

from itertools import groupby

from moeray.cluster.blueprint import Blueprint
from moeray.cluster.placement import Seat
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.plan import GB
from moeray.workers.rates import Rates, Speeds


def summarize(blueprint: Blueprint) -> str:
    settings, plan, placement = blueprint.settings, blueprint.plan, blueprint.placement
    spec, experts = blueprint.checkpoint.spec, placement.of("expert")
    own_bytes = plan.attention_bytes + (0 if experts else plan.expert_bytes[0])
    pool = f"{plan.kv_bytes / GB:.1f} GB of KV for {plan.capacity.pages * PAGE_TOKENS:,} tokens"
    rows = {
        seat.name: f"{_where(seat)}: {own_bytes / GB:.1f} GB, and up to {pool}"
        for seat in placement.of("attention")
    }
    if isinstance(plan, GpuPlan):
        for seat, gpu in zip(placement.of("attention"), settings.gpus, strict=True):
            lines = [f"{_where(seat)}: {own_bytes / GB:.1f} GB", *_on_gpu(plan, gpu)]
            rows[seat.name] = f"\n{'':15}".join(lines)
    for seat in experts:
        rows[seat.name] = f"{_where(seat)}: {plan.expert_bytes[seat.index] / GB:.1f} GB"
    if placement.of("cache"):
        folder = str(settings.cache_dir).encode(errors="replace").decode()
        rows["cache"] = f"up to {settings.cache_size / GB:.1f} GB in {folder}"
    kind = f"{spec.routing.active} of {spec.routing.experts} experts"
    title = (
        f"{blueprint.card.name}: {spec.layers} layers, {kind if spec.expert_layers else 'dense'}, "
        f"context {blueprint.card.context:,}"
    )
    return "\n".join([title, *(f"  {name:<13}{row}" for name, row in rows.items())])


def summarize_rates(blueprint: Blueprint, speeds: Speeds) -> str:
    plan = blueprint.plan
    rates = Rates(blueprint.checkpoint, blueprint.settings.quantize, plan, speeds)
    machine = f"RAM {speeds.memory / GB:g} GB/s, CPU {speeds.cpu / 1e12:g} TOPS"
    if isinstance(plan, GpuPlan):
        machine += (
            f", GPU {speeds.gpu_memory / GB:g} GB/s and {speeds.gpu / 1e12:g} TFLOPS, "
            f"PCIe {speeds.pcie / GB:g} GB/s"
        )
    lines = [f"Ceilings for one stream, assuming {machine}:"]
    for name, rate_at in (("prefill", rates.prefill), ("decode", rates.decode)):
        for depth in (0, plan.capacity.context):
            rate = rate_at(depth)
            lines.append(
                f"  {name:<8}{rate.tokens_per_second:>10,.1f} tokens/s at token {depth:>7,}, "
                f"bound by {rate.bound}"
            )
    return "\n".join(lines)


def _on_gpu(plan: GpuPlan, gpu: int) -> list[str]:
    used, capacity = plan.gpu_bytes - plan.spare_bytes, plan.capacity
    hot = plan.places.get(plan.host_layers[0], 0) if plan.host_layers else 0
    pinned = len(plan.packed) - len(plan.host_layers)
    parts = {
        "weights, without the routed experts": plan.weight_bytes,
        f"KV for {capacity.pages * PAGE_TOKENS:,} tokens": plan.pool_bytes,
        f"routed experts: all of {pinned} layers, {hot} hot in each other": plan.shelf_bytes,
        f"buffers for steps of {capacity.step_tokens:,} tokens": plan.buffer_bytes
        + plan.scratch_bytes,
    }
    parts["the streaming ring, attention's workspace and CUDA"] = used - sum(parts.values())
    return [
        f"cuda:{gpu}: {used / GB:.1f} of {plan.gpu_bytes / GB:.1f} GB",
        *(f"{size / GB:6.1f}  {part}" for part, size in parts.items()),
    ]


def _where(seat: Seat) -> str:
    runs = groupby(enumerate(sorted(seat.cpus)), key=lambda pair: pair[1] - pair[0])
    spans = [[cpu for _, cpu in run] for _, run in runs]
    cpus = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"CPU {cpus}" + ("" if seat.numa_node is None else f", NUMA node {seat.numa_node}")
