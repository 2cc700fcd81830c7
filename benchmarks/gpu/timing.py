"""Timing work on a GPU, and what the GPU can do at best."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


def device_seconds(work: Callable[[], object], runs: int = 7) -> float:
    """The median replay of a graph, so without launch gaps."""
    work()
    graph, seconds = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        work()
    for _ in range(runs):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        seconds.append(began.elapsed_time(ended) / 1000)
    return statistics.median(seconds)


def host_seconds(work: Callable[[], object], runs: int) -> float:
    """The median of `runs`, after one that is not counted."""
    seconds = []
    for _ in range(runs + 1):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


@dataclass(frozen=True)
class Ceilings:
    memory: float  # bytes read and written by a copy, per second
    pcie: float  # from pinned memory
    arithmetic: float  # of a bfloat16 product

    @classmethod
    def measure(cls) -> "Ceilings":
        size, side = 1 << 30, 8192
        source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
        target, pinned = torch.empty_like(source), source[: size // 4].cpu().pin_memory()
        square = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
        product = torch.empty_like(square)
        return cls(
            2 * size / device_seconds(lambda: target.copy_(source)),
            len(pinned) / device_seconds(lambda: target[: len(pinned)].copy_(pinned, True)),
            2 * side**3 / device_seconds(lambda: torch.mm(square, square, out=product)),
        )

    def __str__(self) -> str:
        return (
            f"Ceilings: memory {self.memory / 1e9:.0f} GB/s, PCIe {self.pcie / 1e9:.1f} GB/s, "
            f"bfloat16 {self.arithmetic / 1e12:.0f} TFLOPS."
        )
