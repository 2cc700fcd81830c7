"""A server's configuration in a few lines."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from moeray.cluster.api.model import Defaults
from moeray.cluster.cache.limit import DEFAULT_CACHE_BYTES, limit_of
from moeray.cluster.placement import Member
from moeray.cluster.planning.config import ServerConfig
from moeray.cluster.planning.described_hosts import Share
from moeray.cluster.planning.gains import advise
from moeray.cluster.settings import Settings
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.slots import most_running
from moeray.workers.models.slots import slot_bytes
from moeray.workers.planning.costs import Costs
from moeray.workers.planning.plan import GB, CardPlan, Plan
from moeray.workers.planning.rates import Rates, Speeds

_NEXT_LINE = "\n" + " " * 15
# The settings that change the answer, when they are off their defaults.
_CHANGES = {
    "quantize": "float weights are rounded while loading",
    "kv_dtype": "the KV cache is rounded",
    "context_shift": "a full context drops its older tokens",
    "experts_per_token": "in place of the model's number",
    "expert_scale": "in place of the model's factor",
    "deferred_experts": "that many of each token's experts join a layer late",
    "chat_template": "in place of the model's template",
    "seed": "requests without a seed get the same ones at each start",
}


def summarize(config: ServerConfig, numbered_cpus: bool = True) -> str:
    settings, plan, placement = config.settings, config.plan, config.placement
    spec, ram, rows = config.checkpoint.spec, config.ram_bytes(), {}
    pool = f"{plan.kv_bytes / GB:.1f} GB of KV for {plan.capacity.pages * PAGE_TOKENS:,} tokens"
    for member in placement.of("attention"):
        lines = [
            f"{_where(member, numbered_cpus)}: {(ram[member.name] - plan.kv_bytes) / GB:.1f} GB"
        ]
        if plan.cpu_layers:
            lines[0] += f", with layers 0 to {plan.cpu_layers - 1} and up to {pool}"
        if plan.cards:
            for card, gpu in zip(plan.cards, settings.gpus[member.index], strict=True):
                lines += _on_gpu(plan, card, gpu, config.host_layers)
        else:
            lines[0] += f", and up to {pool}"
        if spec.has_sequence_state:
            lines.append(_slots(config))
        rows[member.name] = _NEXT_LINE.join(lines)
    for member in placement.of("expert"):
        rows[member.name] = f"{_where(member, numbered_cpus)}: {ram[member.name] / GB:.1f} GB"
    if plan.resident is not None:
        rows["on the disk"] = (
            f"all but the {plan.resident} most used of each layer's {spec.routing.experts} experts"
        )
    if config.attention:
        sentences = [text for each in config.attention for text in (each.reason, each.remedy)]
        rows["kernels"] = _printable(_NEXT_LINE.join(filter(None, sentences)))
    if table := config.checkpoint.table:
        rows["n-gram table"] = f"{sum(s.nbytes for s in table) / GB:.1f} GB, read from the disk"
    if draft := config.draft:
        where = "first GPU" if plan.cards else "cores"
        rows["draft model"] = (
            f"{draft.spec.layers} layers, on attention's {where} and counted there"
        )
    if spec.vision:
        rows["images"] = _NEXT_LINE.join(_images(plan))
    if placement.of("cache"):
        folder = _printable(settings.cache_dir)
        limit = limit_of(settings.cache_dir, settings.cache_size)
        more = ", or what it holds if that is more" if limit is None else ""
        rows["cache"] = f"up to {(limit or DEFAULT_CACHE_BYTES) / GB:.1f} GB in {folder}{more}"
    if changes := _changes(settings):
        rows["changes"] = _NEXT_LINE.join(changes)
    if defaults := _defaults(config.card.defaults):
        rows["defaults"] = ", ".join(defaults)
    if not_applied := config.card.vocabulary.not_applied:
        rows["not applied"] = f"the checkpoint's {', '.join(not_applied)}"
    if config.card.aliases:
        rows["also named"] = ", ".join(config.card.aliases)
    kind = f"{spec.routing.active} of {spec.routing.experts} experts"
    title = (
        f"{config.card.name}: {spec.main_layers} layers{' and MTP' * spec.mtp}, "
        f"{kind if spec.expert_layers else 'dense'}, context {config.card.context:,}"
    )
    return "\n".join([title, *(f"  {name:<13}{row}" for name, row in rows.items())])


def summarize_hosts(shares: Sequence[Share]) -> Iterator[str]:
    for index, share in enumerate(shares):
        yield (
            f"  {f'host-{index}':<13}{share.experts} experts of each layer: "
            f"{sum(share.node_bytes) / GB:.1f} of {share.host.memory / GB:.1f} GB, "
            f"at {share.host.bandwidth:g} GB/s"
        )
        if len(share.node_bytes) > 1:
            for node, size in enumerate(share.node_bytes):
                yield f"{'':15}{size / GB:6.1f}  NUMA node {node}"


def summarize_rates(config: ServerConfig, speeds: Speeds, costs: Costs | None = None) -> str:
    """`costs` are those that were measured here, if any."""
    plan = config.plan
    rates = Rates(config.checkpoint, plan, speeds, costs)
    machine = f"RAM {speeds.memory / GB:.4g} GB/s, CPU {speeds.cpu / 1e12:.3g} TOPS"
    if costs:
        machine = f"this host's measured kernels and RAM ({speeds.memory / GB:.0f} GB/s)"
    if plan.cards:
        machine += (
            f", GPU {speeds.gpu_memory / GB:g} GB/s and {speeds.gpu / 1e12:g} TFLOPS, "
            f"PCIe {speeds.pcie / GB:g} GB/s"
        )
    if speeds.hosts:
        machine += f", network {speeds.hosts.network / GB:g} GB/s"
    lines = [f"Projected for one stream, with {machine}:"]
    for name, rate_at in (("prefill", rates.prefill), ("decode", rates.decode)):
        for depth in (0, plan.capacity.context):
            rate = rate_at(depth)
            lines.append(
                f"  {name:<8}{rate.tokens_per_second:>10,.1f} tokens/s at token {depth:>7,}, "
                f"bound by {rate.bound}"
            )
    if tokens := plan.capacity.long_step_tokens:
        lines.append(f"Those prefill rates are for {tokens:,} new tokens. Fewer are slower.")
    return "\n".join([*lines, *advise(config, speeds)])


def _slots(config: ServerConfig) -> str:
    count = config.plan.capacity.slots
    size = count * slot_bytes(config.checkpoint.spec) / GB
    return f"{size:.1f} GB of that is recurrent state, for {most_running(count)} requests at once"


def _images(plan: Plan) -> Iterator[str]:
    yield (
        f"up to {plan.image_bytes / GB:.1f} GB of attention's RAM and "
        f"{plan.router_bytes / GB:.1f} GB of the router's, once they come"
    )
    if plan.cards and not plan.tower_on_card:
        yield "No GPU has room for the vision tower, so attention's few cores run it, slowly."
        yield "Lower --max-context or --image-max-tokens to make room."


def _changes(settings: Settings) -> list[str]:
    return [
        f"--{name.replace('_', '-')} {_printable(value)}: {effect}"
        for name, effect in _CHANGES.items()
        if (value := getattr(settings, name)) != Settings.model_fields[name].default
    ]


def _defaults(defaults: Defaults) -> list[str]:
    """The server's own, for what a request leaves out."""
    values = dict(vars(defaults))
    values = {**values.pop("sampling"), **values}
    return [f"{name} {str(value).lower()}" for name, value in values.items() if value is not None]


def _printable(value: object) -> str:
    """A path may hold bytes that are no text."""
    return str(value).encode(errors="replace").decode()


def _on_gpu(plan: Plan, card: CardPlan, gpu: int, host_layers: Sequence[int]) -> list[str]:
    capacity, in_ram = plan.capacity, [layer for layer in card.packed if layer in host_layers]
    hot = card.places.get(in_ram[0], 0) if in_ram else 0
    pinned, working = len(card.packed) - len(in_ram), card.buffer_bytes + card.scratch_bytes
    experts = f"routed experts: {hot} hot in each layer"
    experts += f", and all those of the last {pinned}" * bool(pinned)
    long_step = f"a prompt of up to {capacity.long_step_tokens:,} tokens, a layer at a time"
    parts = {
        "weights, without the routed experts": card.weight_bytes,
        f"{capacity.kv_dtype} KV for {capacity.pages * PAGE_TOKENS:,} tokens": card.pool_bytes,
        **({"recurrent state": card.slot_bytes} if card.slot_bytes else {}),
        **({experts: card.resident_expert_bytes} if card.packed else {}),
        f"buffers for steps of {capacity.step_tokens:,} tokens": working,
        **({long_step: card.long_step_bytes} if card.long_step_bytes else {}),
        **({"the draft model, with its KV and buffers": card.draft_bytes} if card.draft else {}),
        **({"the vision tower, with its buffers": card.tower_bytes} if card.tower_bytes else {}),
    }
    rest = card.used_bytes - sum(parts.values())
    parts["the streaming ring, attention's workspace and CUDA"] = rest
    layers = (
        f", layers {card.layers[0]} to {card.layers[-1]}"
        if len(plan.cards) > 1 or plan.cpu_layers
        else ""
    )
    return [
        f"cuda:{gpu}{layers}: {card.used_bytes / GB:.1f} of {card.gpu_bytes / GB:.1f} GB",
        *(f"{size / GB:6.1f}  {part}" for part, size in parts.items()),
    ]


def _where(member: Member, numbered_cpus: bool) -> str:
    cores = f"CPU {_ranges(member.cpus)}" if numbered_cpus else f"{len(member.cpus)} cores"
    nodes = member.memory_nodes
    return cores + (f", NUMA node{'s' * (len(nodes) > 1)} {_ranges(nodes)}" if nodes else "")


def _ranges(numbers: Sequence[int]) -> str:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
