"""How much of each GPU an attention worker gets, and where that GPU is."""

import sys
from collections import Counter
from collections.abc import Sequence

from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.workers.errors import UserError
from moeray.workers.machine.cards import find_card
from moeray.workers.planning.plan import CUDA_BYTES


def usable_gpu_bytes(
    settings: Settings, find_gpus: bool, running: Sequence[Status] = ()
) -> list[int]:
    """What every attention worker may use of its first GPU, its second..., if it has any.

    That includes what the `running` ones have, which it replaces.
    """
    gpus = settings.gpus
    if not gpus:
        if settings.gpu_memory or settings.gpu_layers or settings.hot_experts:
            raise UserError("--gpu-memory, --gpu-layers and --hot-experts need --device cuda.")
        return []
    if settings.attention_workers not in (1, len(gpus)):
        raise UserError("Name a GPU for each attention worker, as in --device cuda:0,cuda:1.")
    limits, count = settings.gpu_memory or (sys.maxsize,), len(gpus[0])
    if len(limits) not in (1, count):
        raise UserError(
            f"--gpu-memory has {len(limits)} sizes, but --device gives a worker {count} GPUs. "
            "Give one size, or one for each."
        )
    uses = Counter(gpu for worker in gpus for gpu in worker)
    free = {gpu: find_card(gpu).free_bytes if find_gpus else sys.maxsize for gpu in uses}
    for gpu in uses:
        held = [each for status in running for each in status.gpus if each.index == gpu]
        least = free[gpu] + sum(each.tensor_bytes for each in held)
        earlier = sum(each.budget for each in held)  # so that the same settings fit again
        free[gpu] = max(least, min(earlier, least + len(held) * CUDA_BYTES))
    return [
        min(min(limits[at % len(limits)], free[own[at]]) // uses[own[at]] for own in gpus)
        for at in range(count)
    ]


def gpu_nodes(settings: Settings, find_gpus: bool) -> list[int | None]:
    """The NUMA node of each attention worker's first GPU."""
    return [find_card(own[0]).numa_node if find_gpus else None for own in settings.gpus]
