"""A server with experts on the disk, beside the bound that the disk and the memory set.

    python -m benchmarks.paging v3-slice.gguf --memory 9GB

The bound is the longer of two times: that of the same work with every expert in RAM, and that of
reading the same bytes from the disk. A virtual disk's rate swings, so it is sampled just before
and after each work, and the bound is given for the median sample and for the best.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.launch import serve
from benchmarks.system import peak_memory
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import PREFILL, Depth, decode
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.disk import disk_rate
from tests.e2e.server import Service

WORKLOADS = PREFILL, decode(1)
REPEATS = 2  # after a warm-up
SAMPLES = 6


def counted(server: Service) -> list[float]:
    names = "ram_hits", "ram_misses", "disk_bytes"
    return [server.metric(f"expert_{name}_total") for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    args, flags = parser.parse_known_args()
    checkpoint, _ = open_checkpoint(args.model)
    with serve(args.model, "--cache-size", 0) as server:
        in_ram = [Depth(Client(server.url), 0).measure(each, REPEATS).best for each in WORKLOADS]
    print("| Work | Tokens/s | In RAM | Disk, GB/s | Of the bound | Hits |\n" + "|---" * 6 + "|")
    with peak_memory(), serve(args.model, "--cache-size", 0, *flags) as server:
        for work, whole in zip(WORKLOADS, in_ram, strict=True):
            before, rates = counted(server), [disk_rate(checkpoint) for _ in range(SAMPLES)]
            best = Depth(Client(server.url), 0).measure(work, REPEATS).best
            rates += [disk_rate(checkpoint) for _ in range(SAMPLES)]
            hits, misses, size = (
                now - then for now, then in zip(counted(server), before, strict=True)
            )
            tokens = (1 + REPEATS) * max(work.prompt_tokens, work.new_tokens)
            both = statistics.median(rates), max(rates)
            disk = ", ".join(f"{rate / 1e9:.1f}" for rate in both)
            shares = ", ".join(f"{best / min(whole, tokens * rate / size):.0%}" for rate in both)
            cells = f"{best:.1f} | {whole:.1f} | {disk} | {shares} | {hits / (hits + misses):.0%}"
            print(f"| {work.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
