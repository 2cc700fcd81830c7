"""Recording a decode step once and replaying it."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from moeray.kernels.gpu.attention import Attention


@dataclass
class Step:
    lengths: Sequence[tuple[int, int]]
    replayed: bool
    attention: Attention | None = None  # made by the first layer, which knows the shapes


class Graphs:
    """One CUDA graph per key. Lengths live in device memory, so it serves any context."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, Attention | None]] = {}

    def __len__(self) -> int:
        return len(self._recorded)

    def run(self, key: Hashable, step: Step, work: Callable[[], None]) -> None:
        if key in self._recorded:
            graph, attention = self._recorded[key]
            if attention is not None:
                attention.plan(step.lengths)
            graph.replay()
            return
        # Recording executes nothing and may not compile, so the step itself comes first.
        work()
        self._recorded[key] = record(work), step.attention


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
