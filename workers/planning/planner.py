"""Choosing what goes onto the GPUs, or refusing with the settings that would fit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Quantize
from moeray.workers.errors import UserError
from moeray.workers.experts.shard import shard_bytes
from moeray.workers.machine.memory import available_bytes
from moeray.workers.models.step import Capacity
from moeray.workers.planning.cards import RELAY_TOKENS, RING_SLOTS, TORCH_BYTES, CardPlan, GpuPlan
from moeray.workers.planning.plan import GB, MIN_CONTEXT, MIN_POOL_TOKENS, state_bytes
from moeray.workers.planning.sizes import Choice, Sizes, cuts

STEP_TOKENS = (8192, 4096, 2048, 1024, 512)  # streaming costs the same for any of them
USUAL_STEP = 2048  # a default context leaves room for it


def plan_gpu(
    checkpoint: Checkpoint,
    gpu_bytes: Sequence[int],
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
) -> GpuPlan:
    """Memory goes to the context first, then to longer steps, then to more KV and hot experts.

    `gpu_bytes` is what each of one worker's cards offers. The experts of the last `gpu_layers`
    layers are on a GPU only. `hot_experts` is per layer.
    """
    spec, sizes = checkpoint.spec, Sizes(checkpoint, gpu_bytes, draft)
    for flag, value, most in (
        ("--max-context", max_context, spec.max_context),
        ("--gpu-layers", gpu_layers, len(spec.expert_layers)),
        ("--hot-experts", hot_experts, spec.routing.experts),
        ("The number of one worker's GPUs", len(gpu_bytes), len(cuts(spec)) - 1),
    ):
        if value is not None and value > most:
            raise UserError(f"{flag} is {value}, but this model allows at most {most}.")
    if kv_tokens and max_context and kv_tokens < max_context:
        raise UserError(f"--kv-tokens is {kv_tokens}, but must hold a context of {max_context}.")

    tokens = kv_tokens or max_context or min(MIN_CONTEXT, spec.max_context)
    choice = Choice(quantize, kv_dtype, tokens, STEP_TOKENS[-1], gpu_layers, hot_experts or 0)
    if not sizes.fits(choice):
        remedies = list(_remedies(sizes, choice, max_context, kv_tokens))
        remedies += ["--speculate ngram"] * Sizes(checkpoint, gpu_bytes).fits(choice)
        raise UserError(_shortfall(sizes.cards(choice), choice, remedies))
    if not (max_context or kv_tokens):
        tokens = max(
            tokens, _most_tokens(sizes, replace(choice, step=USUAL_STEP), spec.max_context)
        )
    context = max_context or min(tokens, spec.max_context)

    steps = [step for step in STEP_TOKENS if step <= max(context, STEP_TOKENS[-1])]
    choice = next(filter(sizes.fits, (replace(choice, tokens=tokens, step=n) for n in steps)))
    if kv_tokens is None:
        more = min(card.spare_bytes * choice.pages // card.kv_bytes for card in sizes.cards(choice))
        wanted = max(2 * context, MIN_POOL_TOKENS)
        choice = replace(choice, tokens=min(wanted, (choice.pages + more // 2) * PAGE_TOKENS))

    def on_host(choice: Choice) -> GpuPlan:
        cards, layers = sizes.cards(choice), sizes.host_layers(choice)
        count = 0 if expert_workers is None else expert_workers or 1
        shards = tuple(shard_bytes(checkpoint, at, count, quantize, layers) for at in range(count))
        rings = sum(RING_SLOTS * card.slot_bytes for card in cards)
        # A relayed piece three times over, or a step on its way to the next card or to MTP.
        copies = 3 if spec.mtp else 2 * (len(cards) > 1)
        passing = 4 * spec.hidden * max(3 * RELAY_TOKENS, copies * choice.step)
        return GpuPlan(
            Capacity(choice.pages, context, choice.step, kv_dtype=kv_dtype),
            attention_workers=attention_workers,
            attention_bytes=TORCH_BYTES + rings + passing,
            kv_bytes=choice.pages * state_bytes(spec),
            expert_bytes=shards if expert_workers else shards * attention_workers,
            cards=cards,
            host_layers=layers,
        )

    plan, available = on_host(choice), available_bytes() if available is None else available
    if plan.total_bytes > available:
        least = replace(choice, tokens=kv_tokens or context, step=STEP_TOKENS[-1], hot=0)
        pinned = [replace(least, gpu_layers=n) for n in range(len(spec.expert_layers) + 1)]
        possible = list(filter(sizes.fits, pinned[gpu_layers + 1 :]))
        at = bisect_left(possible, True, key=lambda c: on_host(c).total_bytes <= available)
        raise UserError(_host_shortfall(plan, available, possible[at:]))
    if hot_experts is None:
        cards = (_filled(card, plan.host_layers, spec.routing.experts) for card in plan.cards)
        plan = replace(plan, cards=tuple(cards))
    return plan


def _filled(card: CardPlan, host_layers: Sequence[int], experts: int) -> CardPlan:
    """With as many hot experts as fit."""
    layers = [layer for layer in host_layers if layer in card.layers]
    each = card.spare_bytes // max(sum(card.packed[layer].nbytes for layer in layers), 1)
    hot = dict.fromkeys(layers, min(each, experts)) if each else {}
    return replace(card, places=hot | card.places)


def _most(sizes: Sizes, choice: Choice, field: str, values: range) -> int | None:
    """The largest of `values` that fits."""

    def exceeds(value: Any) -> bool:
        return not sizes.fits(replace(choice, **{field: value}))

    count = bisect_left(values, True, key=exceeds)
    return values[count - 1] if count else None


def _most_tokens(sizes: Sizes, choice: Choice, limit: int) -> int:
    if sizes.fits(replace(choice, tokens=limit)):
        return limit
    return _most(sizes, choice, "tokens", range(1024, limit, 1024)) or 0


def _remedies(
    sizes: Sizes, choice: Choice, max_context: int | None, kv_tokens: int | None
) -> Iterator[str]:
    """Each alone makes it fit."""
    if tokens := _most_tokens(sizes, choice, choice.tokens):
        flags = ["--max-context"] * (not kv_tokens or tokens < (max_context or 0))
        yield " ".join(f"{flag} {tokens}" for flag in flags + ["--kv-tokens"] * bool(kv_tokens))
    if sizes.fits(replace(choice, kv_dtype="q8")):
        yield "--kv-dtype q8"
    for flag, field in (("--gpu-layers", "gpu_layers"), ("--hot-experts", "hot")):
        if (count := _most(sizes, choice, field, range(getattr(choice, field)))) is not None:
            yield f"{flag} {count}"
    choices: tuple[Quantize, ...] = ("q8", "q4")
    yield from (f"--quantize {to}" for to in choices if sizes.fits(replace(choice, quantize=to)))


def _shortfall(cards: Sequence[CardPlan], choice: Choice, remedies: list[str]) -> str:
    card = min(cards, key=lambda card: card.spare_bytes)
    where = "the GPU"
    if len(cards) > 1:
        where = f"the GPU for layers {card.layers[0]} to {card.layers[-1]}"
    rest = card.used_bytes - card.weight_bytes - card.resident_expert_bytes - card.pool_bytes
    others = "the draft model, buffers" if card.draft else "buffers"
    return (
        f"The model needs {card.used_bytes / GB:.1f} GB on {where}, but {card.gpu_bytes / GB:.1f} "
        f"GB is available: {card.weight_bytes / GB:.1f} for weights, {card.resident_expert_bytes / GB:.1f} "
        f"for routed experts, {card.pool_bytes / GB:.1f} for the KV cache of {choice.tokens} "
        f"tokens and {rest / GB:.1f} for {others} and CUDA. "
    ) + (
        f"It fits with {' or '.join(remedies)}."
        if remedies
        else "Free the GPU, add one, lower several settings, choose a smaller file or use "
        "--device cpu."
    )


def _host_shortfall(plan: GpuPlan, available: int, fitting: Sequence[Choice]) -> str:
    return (
        f"The model needs {plan.total_bytes / GB:.1f} GB of the host's memory, but "
        f"{available / GB:.1f} GB is available: {sum(plan.expert_bytes) / GB:.1f} for routed "
        "experts, and the rest for Ray, torch and the staging ring. "
    ) + (
        f"It fits with --gpu-layers {fitting[0].gpu_layers} --hot-experts 0."
        if fitting
        else "Free some memory, or choose a smaller file."
    )
