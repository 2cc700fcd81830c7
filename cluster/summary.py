"""A blueprint in a few lines."""

from itertools import groupby

from moeray.cluster.blueprint import Blueprint
from moeray.cluster.placement import Seat
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.plan import GB


def summarize(blueprint: Blueprint) -> str:
    settings, plan, placement = blueprint.settings, blueprint.plan, blueprint.placement
    spec, experts = blueprint.checkpoint.spec, placement.of("expert")
    own_bytes = plan.attention_bytes + (0 if experts else plan.expert_bytes[0])
    pool = f"{plan.kv_bytes / GB:.1f} GB of KV for {plan.capacity.pages * PAGE_TOKENS:,} tokens"
    rows = {
        seat.name: f"{_where(seat)}: {own_bytes / GB:.1f} GB, and up to {pool}"
        for seat in placement.of("attention")
    }
    for seat in experts:
        rows[seat.name] = f"{_where(seat)}: {plan.expert_bytes[seat.index] / GB:.1f} GB"
    if placement.of("cache"):
        folder = str(settings.cache_dir).encode(errors="replace").decode()
        rows["cache"] = f"up to {settings.cache_size / GB:.1f} GB in {folder}"
    title = (
        f"{blueprint.card.name}: {spec.layers} layers, {spec.routing.active} of "
        f"{spec.routing.experts} experts, context {blueprint.card.context:,}"
    )
    return "\n".join([title, *(f"  {name:<13}{row}" for name, row in rows.items())])


def _where(seat: Seat) -> str:
    runs = groupby(enumerate(sorted(seat.cpus)), key=lambda pair: pair[1] - pair[0])
    spans = [[cpu for _, cpu in run] for _, run in runs]
    cpus = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"CPU {cpus}" + ("" if seat.numa_node is None else f", NUMA node {seat.numa_node}")
