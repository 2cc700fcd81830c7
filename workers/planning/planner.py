"""Choosing the context, the steps and the KV pool, or refusing with the settings that would fit."""

from collections.abc import Sequence
from dataclasses import replace

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import available_bytes
from moeray.workers.models.step import Capacity
from moeray.workers.planning.cards import cuts
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.plan import CardPlan, Plan
from moeray.workers.planning.refusals import refusal
from moeray.workers.planning.sizes import Sizes, largest

MIN_CONTEXT = 2048  # the default is never cut to less
MIN_POOL_TOKENS = 65_536  # where there is room, so that a short context still batches well
CPU_STEPS = (Capacity.step_tokens,)
GPU_STEPS = (512, 1024, 2048, 4096, 8192)  # streaming costs the same for any of them
FEWEST_SLOTS, MOST_SLOTS = 4, 66  # for 1 running request, and for 32
SLOT_SHARE = 4  # further slots take at most one part in this many of what is spare
USUAL_STEP = 2048  # a default context leaves room for it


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
    expert_workers: int | None = 1,
    attention_workers: int = 1,
    available: int | None = None,
) -> Plan:
    """Memory goes to slots and the context, then to longer steps, then to more KV and hot experts.

    `gpu_bytes` is what each of one worker's cards offers. `hot_experts` is per layer. Without
    `max_context`, the context is the model's limit, or as much of it as fits.
    """
    spec = checkpoint.spec
    for flag, value, least, most in (
        ("--max-context", max_context, 1, spec.max_context),
        ("--gpu-layers", gpu_layers, 0, len(spec.expert_layers)),
        ("--hot-experts", hot_experts, 0, spec.routing.experts),
        ("The number of one worker's GPUs", len(gpu_bytes), 0, len(cuts(spec)) - 1),
    ):
        if value is not None and not least <= value <= most:
            raise UserError(
                f"{flag} is {value}, but this model allows at most {most}. "
                f"Choose a value from {least} to {most}."
            )
    if kv_tokens and max_context and kv_tokens < max_context:
        raise UserError(f"--kv-tokens is {kv_tokens}, but must hold a context of {max_context}.")

    available = available_bytes() if available is None else available
    sizes = Sizes(checkpoint, draft, gpu_bytes, expert_workers, available)
    steps = GPU_STEPS if gpu_bytes else CPU_STEPS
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
    )
    if not sizes.fits(choice):
        raise refusal(sizes, choice, max_context, kv_tokens)

    if spec.has_sequence_state:
        choice = replace(choice, slots=_slots(sizes, choice))
    if not (max_context or kv_tokens):
        usual = replace(choice, step=min(USUAL_STEP, steps[-1]))
        choice = replace(choice, tokens=max(tokens, sizes.longest_context(usual, spec.max_context)))
    context = max_context or min(choice.tokens, spec.max_context)
    longer = (replace(choice, step=step) for step in reversed(steps[1:]) if step <= context)
    choice = next(filter(sizes.fits, longer), choice)
    if kv_tokens is None:
        choice = replace(choice, tokens=_pool_pages(sizes, choice, context) * PAGE_TOKENS)

    plan = sizes.plan(choice)
    cards = plan.cards
    if hot_experts is None:
        cards = tuple(_filled(card, plan.host_layers(spec), spec.routing.experts) for card in cards)
    return replace(plan, capacity=replace(plan.capacity, context=context), cards=cards)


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
