"""The one change that would make a planned server faster by the most."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from moeray.cluster.planning.config import ServerConfig
from moeray.kernels.matrix import FORMATS, TYPES
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.errors import UserError
from moeray.workers.planning.plan import Plan
from moeray.workers.planning.rates import Rates, Speeds

# An agent's turn, by which changes are ranked.
DEPTH, PROMPT_TOKENS, REPLY_TOKENS = 16_384, 8192, 400
CONTEXTS = (131_072, 65_536, 32_768)
WORTHWHILE, COSTLY_CONTEXT = 1.05, 1.25


@dataclass(frozen=True)
class Gain:
    change: str
    prefill: float
    decode: float
    turn: float

    def __str__(self) -> str:
        speeds = f"{self.prefill:.1f} times the prefill, {self.decode:.1f} times the decode"
        return f"{self.change}: {speeds}"


def advise(config: ServerConfig, speeds: Speeds) -> Iterator[str]:
    """Flags and files come before hardware."""
    checkpoint, plan = config.checkpoint, config.plan
    depth = min(DEPTH, plan.capacity.context // 2)

    def seconds(rates: Rates) -> tuple[float, float, float]:
        both = rates.prefill(depth, PROMPT_TOKENS), rates.decode(depth)
        prefill, decode = (1 / rate.tokens_per_second for rate in both)
        return prefill, decode, PROMPT_TOKENS * prefill + REPLY_TOKENS * decode

    now = seconds(Rates(checkpoint, plan, speeds))

    def best(changes: Sequence[tuple[str, Checkpoint, Plan]], speeds: Speeds = speeds) -> Gain:
        gains = []
        for name, weights, new_plan in changes:
            then = seconds(Rates(weights, new_plan, speeds))
            gains.append(Gain(name, *(a / b for a, b in zip(now, then, strict=True))))
        return max(gains, key=lambda gain: round(gain.turn, 2), default=Gain("", 1, 1, 1))

    contexts = [*_contexts(config)]
    most, context = best([*contexts, *_others(config)]), best(contexts)
    if most.turn < WORTHWHILE:
        faster = (best([(name, checkpoint, plan)], own) for name, own in _hardware(speeds))
        most = max(faster, key=lambda gain: gain.turn)
    yield f"The most to gain is from {most}."
    if context != most and context.prefill >= COSTLY_CONTEXT:
        yield f"The context leaves little room for long steps. With {context}."


def _replanned(
    config: ServerConfig, name: str, checkpoint: Checkpoint | None = None, **flags: Any
) -> Iterator[tuple[str, Checkpoint, Plan]]:
    """Nothing, if it would not fit."""
    checkpoint = checkpoint or config.checkpoint
    flags = {"max_context": config.plan.capacity.context} | flags
    with suppress(UserError):
        yield name, checkpoint, config.replan(checkpoint, config.settings.model_copy(update=flags))


def _contexts(config: ServerConfig) -> Iterator[tuple[str, Checkpoint, Plan]]:
    for tokens in CONTEXTS if config.plan.cards else ():
        if tokens < config.plan.capacity.context:
            yield from _replanned(config, f"--max-context {tokens}", max_context=tokens)


def _others(config: ServerConfig) -> Iterator[tuple[str, Checkpoint, Plan]]:
    checkpoint = config.checkpoint
    if not config.plan.cards:  # on a GPU it loses FlashInfer, which the rates do not know
        yield from _replanned(config, "--kv-dtype q8, which is less exact", kv_dtype="q8")
    if config.plan.resident is not None:
        whole = replace(config.plan, resident=None)
        yield "enough memory for all the experts", checkpoint, whole
    if not config.settings.quantize:
        yield from _replanned(config, "--quantize q8, which is less exact", quantize="q8")
    slow = {t.format for t in checkpoint.tensors.values() if _decodes_slowly(t.format)}
    for format in ("Q4_K", "Q3_K", "Q2_K") if slow else ():
        tensors = {
            name: replace(tensor, format=format) if tensor.format in slow else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        name = f"a file with {format} in place of {', '.join(sorted(slow))}"
        if fitting := [*_replanned(config, name, replace(checkpoint, tensors=tensors))]:
            yield from fitting
            return


def _decodes_slowly(format: str) -> bool:
    return format in TYPES and FORMATS[TYPES[format].format].decodes_slowly


def _hardware(speeds: Speeds) -> Iterator[tuple[str, Speeds]]:
    yield "twice the RAM bandwidth", replace(speeds, memory=2 * speeds.memory)
    yield "twice the CPU's arithmetic", replace(speeds, cpu=2 * speeds.cpu)
    yield "twice the PCIe bandwidth", replace(speeds, pcie=2 * speeds.pcie)
    yield (
        "a GPU twice as fast",
        replace(speeds, gpu=2 * speeds.gpu, gpu_memory=2 * speeds.gpu_memory),
    )
    if hosts := speeds.hosts:
        faster = replace(hosts, network=2 * hosts.network)
        yield "twice the network's bandwidth", replace(speeds, hosts=faster)
