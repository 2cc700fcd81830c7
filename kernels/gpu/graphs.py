"""Recording a decode step once and replaying it."""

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
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        self._recorded[key] = graph, step.attention
