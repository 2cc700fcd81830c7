"""How fast a thread pool's cores can read memory and multiply."""

import time
from collections.abc import Callable

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import allocate


def ceilings(threads: ThreadPool) -> tuple[float, float]:
    """Per second on these cores: bytes read from memory, and 8-bit vector operations."""
    return read_rate(threads), _best_rate(
        lambda: threads.multiply_registers(200 * len(threads.cpus))
    )


def read_rate(threads: ThreadPool) -> float:
    memory = allocate(1 << 30)
    memory.fill(1)

    def read() -> float:
        threads.read_memory(memory)
        return len(memory)

    return _best_rate(read)


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(8):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)
