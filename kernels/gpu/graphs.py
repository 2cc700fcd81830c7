"""Recording a decode step once and replaying it."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from moeray.kernels.gpu.attention import Attention
from moeray.kernels.gpu.own_attention import Heads


@dataclass
class Step:
    lengths: Sequence[tuple[int, int]]
    replayed: bool
    # Each is made by the first layer that has such heads.
    attentions: dict[Heads, Attention] = field(default_factory=dict)


class Graphs:
    """One CUDA graph per key. Lengths live in device memory, so it serves any context."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Attention]]] = {}

    def __len__(self) -> int:
        return len(self._recorded)

    def run(self, key: Hashable, step: Step, work: Callable[[], None]) -> None:
        if key in self._recorded:
            graph, attentions = self._recorded[key]
            for attention in attentions:
                attention.plan(step.lengths)
            graph.replay()
            return
        # Recording executes nothing and may not compile, so the step itself comes first.
        work()
        self._recorded[key] = record(work), list(step.attentions.values())


def record(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # a finalizer that asks CUDA about an event, as FlashInfer's do, voids a recording
    try:
        # torch's own stream for this stays on the device of the first graph in the process.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()
    finally:
        gc.enable()
    return graph
