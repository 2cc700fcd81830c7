"""How fast a pool's cores can read memory and multiply."""

import time
from collections.abc import Callable

from moeray.kernels.cpu import Pool
from moeray.kernels.matrix import allocate


def ceilings(pool: Pool) -> tuple[float, float]:
    """Per second on these cores: bytes read from memory, and 8-bit vector operations."""
    return read_rate(pool), _best_rate(lambda: pool.multiply_registers(200 * len(pool.cpus)))


def read_rate(pool: Pool) -> float:
    memory = allocate(1 << 30)
    memory.fill(1)

    def read() -> float:
        pool.read_memory(memory)
        return len(memory)

    return _best_rate(read)


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(8):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)
