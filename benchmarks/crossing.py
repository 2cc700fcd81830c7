"""What a layer's way to the expert workers of this host costs, and what a first start reads.

It wants make_model's v3-slice, and an otherwise idle machine.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.expert_workers import Worker, replayed
from benchmarks.launch import serve
from benchmarks.system import descendants, drop_from_page_cache
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.mailbox import MailboxExperts
from tests.cluster.scripted import eventually

CPUS = sorted(os.sched_getaffinity(0))


def hand_overs(model: Path) -> None:
    """One token that chooses no expert, there and back, with all cores changing hands."""
    checkpoint, _ = open_checkpoint(model)
    spec = checkpoint.spec
    ids = np.full((1, spec.routing.active), -1, np.int32)
    call = spec.expert_layers[0], np.ones((1, spec.hidden), np.float32), ids, ids.view(np.float32)
    for count in (1, 2):
        workers = [Worker(checkpoint, CPUS[index::count], range(0)) for index in range(count)]
        threads = ThreadPool(CPUS)
        experts = MailboxExperts([each.call("mailbox") for each in workers], 0, 0, threads, True)
        seconds = replayed(threads, experts, [call] * 200)
        print(f"{count} workers: {1e6 * median(seconds() for _ in range(500)):.1f} µs a layer")


def object_refs(model: Path) -> None:
    """The server's own counters, for steps of one token and of 1,024."""
    names = "transport_seconds_total", "object_ref_calls_total"
    for workers in (1, 2, 8):
        flags = "--expert-workers", workers, "--transport", "object-ref", "--cache-size", 0
        with serve(model, *flags) as server:
            server.complete([4] * 1024, 4)
            for name, prompt, reply in ("1", 1, 60), ("1,024", 3072, 1):
                before = [server.metric(each) for each in names]
                server.complete(np.random.default_rng().integers(300, 4000, prompt).tolist(), reply)
                seconds, calls = np.subtract([server.metric(each) for each in names], before)
                print(f"{workers} workers, {name} tokens: {1e3 * seconds / calls:.2f} ms a layer")


def reads(model: Path) -> None:
    """From the disk, by all of a new server's processes, until the weights' hash is known."""
    drop_from_page_cache([model])
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(model, "--cache-dir", folder, "--expert-workers", 4),
    ):
        eventually(lambda: any(Path(folder).glob("fingerprints/*")), 600)
        own = [process.io_counters().read_bytes for process in descendants()[1:]]
        share, seconds = sum(own) / model.stat().st_size, time.monotonic() - began
        print(f"{share:.2f} times the file, in {seconds:.0f} s")


def main() -> None:
    parts = {part.__name__.replace("_", "-"): part for part in (hand_overs, object_refs, reads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    parts[args.part](args.model)


if __name__ == "__main__":
    main()
