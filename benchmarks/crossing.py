"""What a layer's way to the expert workers of this host costs, and what a first start reads.

It wants make_model.py's v3-slice, and an otherwise idle machine.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from benchmarks.cache import drop_from_page_cache
from benchmarks.hops import medians, step
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.experts.shard import ExpertShard
from tests.cluster.scripted import eventually
from tests.e2e.server import Server

CPUS = sorted(os.sched_getaffinity(0))


def _serve(checkpoint: Checkpoint, cpus: list[int], pipe: Connection) -> None:
    server = MailboxServer(ExpertShard(checkpoint, ThreadPool(cpus), experts=()), 1, 0)
    pipe.send(server.address)
    pipe.recv()


def hand_overs(model: Path) -> None:
    """One token that chooses no expert, there and back, with all cores changing hands."""
    checkpoint, context = open_checkpoint(model)[0], multiprocessing.get_context("spawn")
    spec = checkpoint.spec
    ids = np.full((1, spec.routing.active), -1, np.int32)
    call = spec.expert_layers[0], np.ones((1, spec.hidden), np.float32), ids, ids.view(np.float32)
    for count in (1, 2):
        pipes = [context.Pipe() for _ in range(count)]
        for index, (_, theirs) in enumerate(pipes):
            context.Process(target=_serve, args=(checkpoint, CPUS[index::count], theirs)).start()
        threads = ThreadPool(CPUS)
        experts = MailboxExperts([ours.recv() for ours, _ in pipes], 0, 0, threads, True)
        [seconds] = medians({0: step(threads, experts, [call] * 200)}, 3).values()
        print(f"{count} workers: {1e6 * seconds:.1f} µs a layer")
        for ours, _ in pipes:
            ours.send(None)


def object_refs(model: Path) -> None:
    """The server's own counters, for steps of one token and of 1,024."""
    names = "transport_seconds_total", "object_ref_calls_total"
    for workers in (1, 2, 8):
        flags = "--expert-workers", workers, "--transport", "object-ref", "--speculate", "off"
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(model, Path(folder), *flags, "--cache-size", 0) as server,
        ):
            server.ready().complete([4] * 1024, 4)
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
        Server(model, Path(folder), "--expert-workers", 4) as server,
    ):
        server.ready()
        eventually(lambda: any(Path(folder).glob("cache/fingerprints/*")), 600)
        own = [process.io_counters().read_bytes for process in server.processes()[1:]]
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
