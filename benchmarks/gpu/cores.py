"""How one layer of DeepSeek-V3's experts scales with the host's cores, beside the memory's rate."""

from collections.abc import Iterator

import numpy as np

from benchmarks.formats import INNER, WEIGHTS, WIDTH, copied, seconds_per_expert
from benchmarks.gpu.scale import Scale
from moeray.kernels import _native
from moeray.kernels.activation import SWIGLU
from moeray.kernels.ceilings import read_rate
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.isa import ISAS, sample_matrix
from moeray.kernels.matrix import packed_bytes
from moeray.workers.machine.topology import discover

FORMAT = "Q4_K"
EXPERTS = 48  # 1.2 GB, which no cache holds
BATCHES = 16, 128  # tokens for each expert


def scaling(scale: Scale) -> Iterator[str]:
    """Then every slower instruction set on all cores, which shows what AMX gains."""
    topology, random = discover(), np.random.default_rng(0)
    most, experts = len(topology.cpus), EXPERTS if scale.real else 1
    up, down = (sample_matrix(FORMAT, *shape, random) for shape in ((INNER, WIDTH), (WIDTH, INNER)))
    layer = [(copied(up), copied(up), copied(down)) for _ in range(experts)]
    shard, nbytes = _native.Shard(WIDTH, {0: layer}, SWIGLU), 3 * packed_bytes(FORMAT, INNER, WIDTH)
    counts = sorted({*(1 << n for n in range(most.bit_length())), topology.default_threads, most})

    yield f"{FORMAT} experts on {topology.default_threads} cores with {most} threads in all.\n"
    heads = ["Threads", "ISA", "Memory, GB/s", "One token, GB/s", "of the memory's", "Speed-up"]
    heads += [f"GOP/s at {tokens} tokens" for tokens in BATCHES]
    yield from [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    alone = None
    for count, isa in [*((n, ISAS[0]) for n in counts), *((most, isa) for isa in ISAS[1:-1])]:
        threads = ThreadPool([cpu.id for cpu in topology.pick(count)], isa)
        memory, rate = read_rate(threads), nbytes / seconds_per_expert(threads, shard, experts, 1)
        alone = alone or rate
        cells = [count, threads.isa, f"{memory / 1e9:.1f}", f"{rate / 1e9:.1f}"]
        cells += [f"{rate / memory:.0%}", f"{rate / alone:.1f}"]
        for tokens in BATCHES:
            seconds = seconds_per_expert(threads, shard, min(experts, 8), tokens)
            cells.append(f"{2 * WEIGHTS * tokens / seconds / 1e9:.0f}")
        yield f"| {' | '.join(map(str, cells))} |"
        del threads  # whose idle threads may spin
    yield ""
