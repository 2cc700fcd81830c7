"""How much of each GPU an attention worker gets, and where that GPU is."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.workers.errors import UserError
from moeray.workers.machine.cards import Card, find_card
from moeray.workers.planning.plan import CUDA_BYTES


def require_gpu_flags_agree(settings: Settings) -> None:
    gpus = settings.gpus
    if not gpus:
        if (
            settings.gpu_memory
            or settings.gpu_layers
            or settings.hot_experts
            or settings.cpu_layers
        ):
            raise UserError(
                "--gpu-memory, --gpu-layers, --cpu-layers and --hot-experts need --device cuda."
            )
        return
    if settings.attention_workers not in (1, len(gpus)):
        raise UserError("Name a GPU for each attention worker, as in --device cuda:0,cuda:1.")
    limits, count = settings.gpu_memory, len(gpus[0])
    if limits and len(limits) not in (1, count):
        raise UserError(
            f"--gpu-memory has {len(limits)} sizes, but --device gives a worker {count} GPUs. "
            "Give one size, or one for each."
        )


def find_cards(settings: Settings) -> dict[int, Card]:
    return {gpu: find_card(gpu) for gpu in sorted(set(chain(*settings.gpus)))}


def usable_gpu_bytes(
    settings: Settings, cards: Mapping[int, Card], running: Sequence[Status] = ()
) -> list[int]:
    """What every attention worker may use of its first GPU, its second..., if it has any.

    That includes what the `running` ones have, which it replaces. Without `cards`, all is free.
    """
    gpus, limits = settings.gpus, settings.gpu_memory or (sys.maxsize,)
    uses = Counter(gpu for worker in gpus for gpu in worker)
    free = {gpu: cards[gpu].free_bytes if cards else sys.maxsize for gpu in uses}
    for gpu in uses:
        held = [each for status in running for each in status.gpus if each.index == gpu]
        least = free[gpu] + sum(each.tensor_bytes for each in held)
        earlier = sum(each.budget for each in held)  # so that the same settings fit again
        free[gpu] = max(least, min(earlier, least + len(held) * CUDA_BYTES))
    return [
        min(min(limits[at % len(limits)], free[own[at]]) // uses[own[at]] for own in gpus)
        for at in range(len(gpus[0]) if gpus else 0)
    ]


def gpu_nodes(settings: Settings, cards: Mapping[int, Card]) -> list[int | None]:
    """The NUMA node of each attention worker's first GPU."""
    return [cards[own[0]].numa_node if cards else None for own in settings.gpus]
