"""Saying why a model does not fit, and with which settings it would."""

from collections.abc import Iterator
from dataclasses import replace

from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.errors import UserError
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.plan import GB, RUNTIME_BYTES, Plan
from moeray.workers.planning.sizes import Sizes, largest


def refusal(
    sizes: Sizes, choice: Choice, max_context: int | None, kv_tokens: int | None
) -> UserError:
    plan = sizes.plan(choice)
    kv = f"the KV cache of {choice.tokens} tokens"
    shortfalls = [_on_host(plan, kv, sizes.available)] * (plan.total_bytes > sizes.available)
    otherwise = "Free some memory, raise the container's limit, or choose a smaller file."
    if any(card.spare_bytes < 0 for card in plan.cards):
        shortfalls.insert(0, _on_card(plan, kv))
        otherwise = (
            "Free the GPU, add one, lower several settings, choose a smaller file or use "
            "--device cpu."
        )
    remedies = [*_shorter(sizes, choice, max_context, kv_tokens), *_others(sizes, choice, plan)]
    advice = f"It fits with {' or '.join(remedies)}." if remedies else otherwise
    return UserError(" ".join([*shortfalls, advice]))


def _on_card(plan: Plan, kv: str) -> str:
    card = min(plan.cards, key=lambda card: card.spare_bytes)
    layers = f" for layers {card.layers[0]} to {card.layers[-1]}" if len(plan.cards) > 1 else ""
    parts = {
        "weights": card.weight_bytes,
        "routed experts": card.resident_expert_bytes,
        kv: card.pool_bytes,
    }
    rest = "the draft model, buffers and CUDA" if card.draft else "buffers and CUDA"
    parts[rest] = card.used_bytes - sum(parts.values())
    return _shortfall(f"on the GPU{layers}", card.gpu_bytes, parts)


def _on_host(plan: Plan, kv: str, available: int) -> str:
    own = "torch and the staging ring" if plan.cards else "other weights and buffers"
    parts = {
        "routed experts": sum(plan.expert_bytes),
        own: plan.attention_workers * (plan.attention_bytes - plan.image_bytes),
        "images": plan.attention_workers * plan.image_bytes + plan.router_bytes,
        kv: plan.attention_workers * plan.kv_bytes,
        "Ray and Python": RUNTIME_BYTES + plan.crossing_bytes,
    }
    return _shortfall("of the host's memory" if plan.cards else "of memory", available, parts)


def _shortfall(where: str, available: int, parts: dict[str, int]) -> str:
    *most, last = (f"{size / GB:.1f} for {part}" for part, size in parts.items() if size)
    return (
        f"The model needs {sum(parts.values()) / GB:.1f} GB {where}, but {available / GB:.1f} GB "
        f"is available: {', '.join(most)} and {last}."
    )


def _shorter(
    sizes: Sizes, choice: Choice, max_context: int | None, kv_tokens: int | None
) -> Iterator[str]:
    if kv_tokens and (tokens := sizes.most_tokens(choice, kv_tokens)):
        context = f"--max-context {tokens} " if tokens < (max_context or 0) else ""
        yield f"{context}--kv-tokens {tokens}"
    elif not kv_tokens and (tokens := sizes.longest_context(choice, choice.tokens)):
        yield f"--max-context {tokens}"


def _others(sizes: Sizes, choice: Choice, plan: Plan) -> Iterator[str]:
    """Each alone makes it fit."""
    if sizes.fits(replace(choice, kv_dtype="q8")):
        yield "--kv-dtype q8"
    if plan.cards:
        yield from _experts_moved(sizes, choice)
    smaller: tuple[Quantize, ...] = ("q8", "q4")
    yield from (f"--quantize {to}" for to in smaller if sizes.fits(replace(choice, quantize=to)))
    if not plan.cards and sizes.fits(replace(choice, attention_workers=1)):
        yield "--attention-workers 1"
    if sizes.fits(replace(choice, drafts=False)):
        yield "--speculate ngram"
    if sizes.fits(replace(choice, tower=None)):
        yield "--no-images"


def _experts_moved(sizes: Sizes, choice: Choice) -> Iterator[str]:
    """Fewer --gpu-layers relieve a card, and more the host."""
    counts = sorted(
        range(len(sizes.spec.expert_layers) + 1), key=lambda n: abs(n - choice.gpu_layers)
    )
    hot = largest(range(choice.hot), lambda count: sizes.fits(replace(choice, hot=count)))
    for kept in (choice.hot, 0) if hot is None and choice.hot else (choice.hot,):
        fitting = (n for n in counts if sizes.fits(replace(choice, gpu_layers=n, hot=kept)))
        if (layers := next(fitting, None)) is not None:
            yield f"--gpu-layers {layers}" + " --hot-experts 0" * (kept != choice.hot)
            break
    if hot is not None:
        yield f"--hot-experts {hot}"
