"""Timing work on a GPU, and what the GPU can do at best."""

import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from benchmarks.gpu.scale import Scale
from benchmarks.turns import timed
from moeray.kernels.gpu.graphs import record


def each_alone(*measurements: Iterator[str]) -> Iterator[str]:
    """One that fails does not hide the later ones."""
    for lines in measurements:
        try:
            yield from lines
        except Exception:
            yield from ["FAILED:", "```", traceback.format_exc().rstrip(), "```"]


def device_seconds(scale: Scale, work: Callable[[], object], runs: int = 7) -> float:
    """The median replay of a graph, so without launch gaps."""
    first_run = timed(work)
    if not scale.real:
        return first_run
    graph, seconds = record(work), []
    for _ in range(runs):
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record()
        graph.replay()
        last.record()
        last.synchronize()
        seconds.append(first.elapsed_time(last) / 1000)
    return statistics.median(seconds)


def host_seconds(work: Callable[[], object], runs: int) -> float:
    """The median of `runs`, after one that is not counted."""
    return statistics.median([timed(work) for _ in range(runs + 1)][1:])


@dataclass(frozen=True)
class Ceilings:
    memory: float  # bytes read and written by a copy, per second
    pcie: float  # from pinned memory
    arithmetic: float  # of a bfloat16 product

    @classmethod
    def measure(cls, scale: Scale) -> "Ceilings":
        size, side = (1 << 30, 8192) if scale.real else (1 << 20, 64)
        source = torch.randint(256, (size,), dtype=torch.uint8, device=scale.device)
        target = torch.empty_like(source)
        pinned = torch.zeros(size // 4, dtype=torch.uint8, pin_memory=scale.real)
        square = torch.randn(side, side, dtype=torch.bfloat16, device=scale.device)
        product = torch.empty_like(square)

        def upload() -> None:
            target[: len(pinned)].copy_(pinned)

        return cls(
            2 * size / device_seconds(scale, lambda: target.copy_(source)),
            len(pinned) / host_seconds(upload, 7),
            2 * side**3 / device_seconds(scale, lambda: torch.mm(square, square, out=product)),
        )

    def __str__(self) -> str:
        return (
            f"Ceilings: memory {self.memory / 1e9:.0f} GB/s, PCIe {self.pcie / 1e9:.1f} GB/s, "
            f"bfloat16 {self.arithmetic / 1e12:.0f} TFLOPS."
        )
