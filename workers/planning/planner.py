"""Choosing the context, the steps and the KV pool, or refusing with the settings that would fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.errors import UserError
from moeray.workers.experts.mailbox import largest_batch
from moeray.workers.machine.memory import available_bytes
from moeray.workers.models.step import USUAL_STEP
from moeray.workers.planning.cards import cuts
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.growth import growth
from moeray.workers.planning.paging import DiskLimit, filled
from moeray.workers.planning.plan import CardPlan, Plan
from moeray.workers.planning.refusals import refusal
from moeray.workers.planning.sizes import Sizes, largest

MIN_CONTEXT = 2048  # the default is never cut to less
MIN_POOL_TOKENS = 65_536  # where there is room, so that a short context still batches well
GPU_STEPS = (512, 1024, 2048, 4096, 8192)
LONG_STEPS = (32_768, 16_384, 8192, 4096)  # the first is also the most that a kill can lose
SNAPSHOT_TOKENS, LONG_STEP_SLOTS = 2048, 8  # a long step takes a slot for each, and that many more
USEFUL_CONTEXT = 32_768  # on a GPU, the default comes before long steps; half of it, before layers
FEWEST_SLOTS, MOST_SLOTS = 4, 66  # for 1 running request, and for 32
SLOT_SHARE = 4  # further slots take at most one part in this many of what is spare
USUAL_GPU_STEP = 2048  # a default context leaves room for it


def make_plan(
    checkpoint: Checkpoint,
    gpu_bytes: Sequence[int] = (),
    *,
    draft: Checkpoint | None = None,
    quantize: Quantize = None,
    kv_dtype: KvDtype = "bf16",
    kv_tokens: int | None = None,
    max_context: int | None = None,
    gpu_layers: int = 0,
    hot_experts: int | None = None,
    cpu_layers: int | None = None,
    expert_workers: int | None = 1,
    attention_workers: int = 1,
    cores: int = 1,
    available: int | None = None,
    resident_experts: int | None = None,
    disk_rate: Callable[[], float] | None = None,
) -> Plan:
    """Memory goes to slots and the context, then to steps, then to more KV and hot experts.

    A tower gets a card's memory before those, unless that alone would send layers to the CPU.

    `gpu_bytes` is what each of one worker's cards offers. `hot_experts` is per layer. Without
    `max_context`, the context is the model's limit, or as much of it as fits. Without
    `cpu_layers`, as few stay on the CPU as the cards' memory allows. Given a `disk_rate`, experts
    that do not fit stay on the disk, as do those of a layer beyond `resident_experts`.
    """
    spec = checkpoint.spec
    for flag, value, least, most in (
        ("--max-context", max_context, 1, spec.max_context),
        ("--gpu-layers", gpu_layers, 0, len(spec.expert_layers)),
        ("--hot-experts", hot_experts, 0, spec.routing.experts),
        ("--resident-experts", resident_experts, 0, spec.routing.experts),
        ("The number of one worker's GPUs", len(gpu_bytes), 0, len(cuts(spec)) - 1),
    ):
        if value is not None and not least <= value <= most:
            raise UserError(
                f"{flag} is {value}, but this model allows at most {most}. "
                f"Choose a value from {least} to {most}."
            )
    # Any rows of such a matrix lie all over it.
    if any(tensor.column_step for tensor in checkpoint.tensors.values()):
        if resident_experts not in (None, spec.routing.experts):
            raise UserError("Transposed experts cannot stay on the disk. Use the model's GGUF.")
        disk_rate = None
    firsts = [0]  # where the first card's layers may begin
    if gpu_bytes and not spec.routing.deferred:
        firsts = [at for at in cuts(spec)[: -len(gpu_bytes)] if at <= spec.layers - gpu_layers]
    if cpu_layers and cpu_layers not in firsts:
        nearest = min(firsts, key=lambda at: abs(at - cpu_layers))
        raise UserError(
            f"--cpu-layers is {cpu_layers}, but the model cannot be divided there with these "
            f"settings. The nearest that works is {nearest}."
        )
    if kv_tokens and max_context and kv_tokens < max_context:
        raise UserError(f"--kv-tokens is {kv_tokens}, but must hold a context of {max_context}.")

    available = available_bytes() if available is None else available
    sizes = Sizes(checkpoint, draft, gpu_bytes, expert_workers, available)
    batch = largest_batch(spec, attention_workers * (expert_workers or 0))
    steps: Sequence[int] = GPU_STEPS if gpu_bytes else range(USUAL_STEP, batch + 1, USUAL_STEP)
    tokens = kv_tokens or max_context or min(MIN_CONTEXT, spec.max_context)
    choice = Choice(
        quantize,
        kv_dtype,
        tokens,
        steps[0],
        gpu_layers,
        hot_experts or 0,
        attention_workers,
        bool(draft),
        FEWEST_SLOTS,
        cpu_layers or 0,
        resident=None if resident_experts == spec.routing.experts else resident_experts,
    )
    given = kv_tokens or max_context
    useful, tolerable = (
        given or min(each, spec.max_context) for each in (USEFUL_CONTEXT, USEFUL_CONTEXT // 2)
    )

    def divided(choice: Choice) -> Choice:
        """Between the CPU and the cards."""
        on_cards = sizes.fits_on_cards(replace(choice, tokens=tolerable))
        if cpu_layers is not None or gpu_layers or hot_experts or on_cards:
            return choice
        wanted = replace(choice, tokens=useful, step=USUAL_STEP, tower="card")
        fewer = (replace(wanted, cpu_layers=at) for at in firsts)
        return next(filter(sizes.fits, fewer), choice)

    whole, choice, limit = choice, divided(choice), None
    if not sizes.fits(choice):
        lean = divided(replace(whole, resident=0))
        if disk_rate and resident_experts is None and sizes.fits(lean):
            limit = DiskLimit(checkpoint, sizes, lean, disk_rate())
        if not limit or limit.most < limit.fewest:
            why = refusal(sizes, choice, max_context, kv_tokens)
            raise UserError(f"{why} {limit.excuse()}") if limit else why
        choice = limit.with_room()
    if gpu_bytes and sizes.fits_on_cards(replace(choice, tokens=tolerable, tower="card")):
        choice = replace(choice, tower="card")
    if gpu_bytes and not given:
        choice = replace(choice, tokens=max(tokens, sizes.most_tokens(choice, useful)))
    if spec.has_sequence_state:
        choice = replace(choice, slots=_slots(sizes, choice))
    if choice.cpu_layers:
        steps = tuple(step for step in steps if step <= USUAL_STEP)
    elif not gpu_bytes and steps[1:]:
        choice = replace(choice, growth=growth(checkpoint, sizes.plan(choice), cores, steps[1:]))
        steps = steps[: 1 + len(choice.growth)]

    def grown(choice: Choice, long_steps: Sequence[int]) -> Plan:
        if not given:
            usual = replace(choice, step=min(USUAL_GPU_STEP, steps[-1]) if gpu_bytes else steps[0])
            usual = _with_long_step(sizes, usual, spec.max_context, long_steps)
            longest = sizes.longest_context(usual, spec.max_context)
            choice = replace(choice, tokens=max(choice.tokens, longest))
        context = max_context or min(choice.tokens, spec.max_context)
        choice = _with_steps(sizes, choice, context, steps, long_steps)
        if kv_tokens is None:
            choice = replace(choice, tokens=_pool_pages(sizes, choice, context) * PAGE_TOKENS)
        plan = sizes.plan(filled(sizes, choice) if limit else choice)
        if disk_rate and plan.resident is not None:
            plan = replace(plan, disk_rate=disk_rate())
        cards, in_ram = plan.cards, plan.host_layers(spec)
        if hot_experts is None:
            cards = tuple(_filled(card, in_ram, spec.routing.experts) for card in cards)
        return replace(plan, capacity=replace(plan.capacity, context=context), cards=cards)

    plan = grown(choice, ())
    cold = any(c.places.get(at) != spec.routing.experts for c in plan.cards for at in c.packed)
    streams = cold and expert_workers is not None
    return grown(choice, LONG_STEPS) if streams and not choice.cpu_layers else plan


def _with_steps(
    sizes: Sizes, choice: Choice, context: int, steps: Sequence[int], long_steps: Sequence[int]
) -> Choice:
    """A long step saves most. Then come larger chunks, and then keeping its rows on the card."""
    long = _with_long_step(sizes, choice, context, long_steps)
    larger = (replace(long, step=step) for step in reversed(steps[1:]) if step <= context)
    long = next(filter(sizes.fits, larger), long)
    if long.long_step <= long.step:
        return replace(choice, step=long.step)
    on_card = replace(long, keeps_on_host=False)
    return on_card if sizes.fits(on_card) else long


def _with_long_step(sizes: Sizes, choice: Choice, context: int, lengths: Sequence[int]) -> Choice:
    """The first that fits, if any does."""

    def sized(tokens: int) -> Choice:
        slots = FEWEST_SLOTS + LONG_STEP_SLOTS + tokens // SNAPSHOT_TOKENS
        slots *= sizes.spec.has_sequence_state
        return replace(choice, long_step=tokens, slots=max(choice.slots, slots))

    return next(filter(sizes.fits, (sized(min(tokens, context)) for tokens in lengths)), choice)


def _slots(sizes: Sizes, choice: Choice) -> int:
    def affordable(more: int) -> bool:
        return sizes.fits(replace(choice, slots=choice.slots + SLOT_SHARE * more))

    return choice.slots + (largest(range(0, MOST_SLOTS - choice.slots + 1, 2), affordable) or 0)


def _pool_pages(sizes: Sizes, choice: Choice, context: int) -> int:
    """Beyond one context, it leaves half of the host's room, and of what each card has spare."""
    limits = [max(2 * context, MIN_POOL_TOKENS) // PAGE_TOKENS, sizes.host_pages(choice) // 2]
    for card in sizes.plan(choice).cards:
        if card.kv_bytes:
            limits.append(choice.pages + card.spare_bytes * choice.pages // card.kv_bytes // 2)
    return max(choice.pages, min(limits))


def _filled(card: CardPlan, host_layers: range, experts: int) -> CardPlan:
    """With as many hot experts as fit."""
    layers = [layer for layer in host_layers if layer in card.layers]
    each = card.spare_bytes // max(sum(card.packed[layer].nbytes for layer in layers), 1)
    hot = dict.fromkeys(layers, min(each, experts)) if each else {}
    return replace(card, places=hot | card.places)
