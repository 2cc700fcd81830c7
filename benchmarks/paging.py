"""A server with experts on the disk, beside the bound that the disk and the memory set.

    python -m benchmarks.paging v3-slice.gguf --memory 9GB

The bound is the longer of two times: that of the same work with every expert in RAM, and that of
reading the same bytes from the disk. A virtual disk's rate swings, so it is sampled just before
and after each work, and the bound is given for the median sample and for the best.
"""

import statistics
import sys
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.launch import launched
from benchmarks.overhead import peak_memory
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import PREFILL, Depth, decode
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.disk import disk_rate
from tests.e2e.server import COMMAND

WORKLOADS = PREFILL, decode(1)
REPEATS = 2  # after a warm-up
SAMPLES = 6


def counted(url: str) -> list[float]:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return [totals[f"moeray_expert_{name}"] for name in ("ram_hits", "ram_misses", "disk_bytes")]


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    model, *flags = sys.argv[1:]
    checkpoint, _ = open_checkpoint(Path(model))
    command = [*COMMAND, "serve", model, "--speculate", "off", "--cache-size", "0"]
    with launched(command) as url:
        in_ram = [Depth(Client(url), 0).measure(each, REPEATS).best for each in WORKLOADS]
    print("| Work | Tokens/s | In RAM | Disk, GB/s | Of the bound | Hits |\n" + "|---" * 6 + "|")
    with peak_memory("of all processes"), launched([*command, *flags]) as url:
        for work, whole in zip(WORKLOADS, in_ram, strict=True):
            before, rates = counted(url), [disk_rate(checkpoint) for _ in range(SAMPLES)]
            best = Depth(Client(url), 0).measure(work, REPEATS).best
            rates += [disk_rate(checkpoint) for _ in range(SAMPLES)]
            hits, misses, size = (
                now - then for now, then in zip(counted(url), before, strict=True)
            )
            tokens = (1 + REPEATS) * max(work.prompt_tokens, work.new_tokens)
            both = statistics.median(rates), max(rates)
            disk = ", ".join(f"{rate / 1e9:.1f}" for rate in both)
            shares = ", ".join(f"{best / min(whole, tokens * rate / size):.0%}" for rate in both)
            cells = f"{best:.1f} | {whole:.1f} | {disk} | {shares} | {hits / (hits + misses):.0%}"
            print(f"| {work.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
