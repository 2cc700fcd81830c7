"""How each operation of a layer is cut into tasks for many threads. It needs only a header.

One core runs all the tasks, on blank weights, and times them. A job is projected to take as many
rounds as its tasks need on that many threads. What lies outside the jobs is serial.
"""

import argparse
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity, Progress, Span
from moeray.workers.planning.measured import NoExperts, Written, blank

Jobs = list[tuple[int, float]]  # each one's tasks and seconds


@dataclass
class Operation:
    threads: int
    serial: float
    jobs: Jobs

    @property
    def work(self) -> float:
        return self.serial + sum(seconds for _, seconds in self.jobs)

    @property
    def projected(self) -> float:
        rounds = (math.ceil(n / self.threads) * seconds / n for n, seconds in self.jobs if n)
        return self.serial + sum(rounds)

    @property
    def tasks(self) -> int:
        """Of its longest job."""
        return max(self.jobs, key=lambda job: job[1], default=(1, 0))[0]


def simulated(pool: ThreadPool, threads: int, work: Callable[[], object]) -> Operation:
    program = pool.record(work)
    seconds, jobs = min(pool.simulate(program, threads) for _ in range(2))
    return Operation(threads, seconds - sum(each for _, each in jobs), jobs)


class Tracing(Written):
    def __init__(self, pool: ThreadPool, threads: int) -> None:
        super().__init__(pool)
        self.operations: dict[str, Operation] = {}
        self._simulated = threads
        for name, operation in [*vars(self).items(), ("choose", self.choose)]:
            if callable(operation):
                setattr(self, name, partial(self._trace, name, operation))

    def run(self, key: Hashable, lengths: object, work: Callable[[], None]) -> None:
        self.operations = defaultdict(lambda: Operation(self._simulated, 0, []))
        work()

    def _trace(self, name: str, operation: Callable[..., None], *args: Any) -> None:
        if name == "project":
            name += f" {args[0].shape[1]} to {sum(matrix.rows for matrix, _ in args[1:])}"
        one = simulated(self.threads, self._simulated, partial(operation, *args))
        self.operations[name].serial += one.serial
        self.operations[name].jobs += one.jobs


def trace_layer(
    checkpoint: Checkpoint, threads: int, workers: int, tokens: int, depth: int
) -> dict[str, Operation]:
    """A layer with routed experts. Their entry is that of one of the `workers`."""
    spec, pool = checkpoint.spec, ThreadPool([min(os.sched_getaffinity(0))])
    layer, pages = spec.expert_layers[0], range(pages_for(depth + tokens))
    ops, routing = Tracing(pool, threads), spec.routing
    draws = np.random.default_rng(0).random((tokens, routing.experts))
    ids = draws.argsort()[:, : routing.active].astype(np.int32)
    with blank(checkpoint) as zeros:
        capacity = Capacity(len(pages), depth + tokens, tokens)
        weights = WeightLoader(zeros, ops, pool)
        decoder = Decoder(weights, NoExperts(), capacity, held=range(layer, layer + 1))
        held = np.unique(ids).tolist()
        loader = Loader(ShardSlice(zeros, 0, workers), pool, passed=lambda _: None)
        shard = ExpertShard(loader, [layer], held)
    decoder.advance(Progress([Span([0] * tokens, depth, pages, logits=0)], layer), 1)
    hidden, out = np.ones((2, tokens, spec.hidden), np.float32)
    call = partial(shard.compute, layer, hidden, ids, np.ones(ids.shape, np.float32), out)
    return {**ops.operations, "routed experts": simulated(pool, threads // workers, call)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=192)
    parser.add_argument("--expert-workers", type=int, default=8)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 1024], help="in a step")
    parser.add_argument("--depth", type=int, default=4096)
    args = parser.parse_args()
    checkpoint, _ = open_checkpoint(args.model)
    for tokens in args.tokens:
        traced = trace_layer(checkpoint, args.threads, args.expert_workers, tokens, args.depth)
        whole = sum(each.projected for each in traced.values())
        print(f"\n| {tokens} tokens | Tasks | Threads | Serial share | Threads busy | Time |")
        print("|---|---|---|---|---|---|")
        for name, each in traced.items():
            print(
                f"| {name} | {each.tasks} | {each.threads} | {each.serial / each.work:.2%} | "
                f"{each.work / each.projected / each.threads:.0%} | {each.projected / whole:.1%} |"
            )
        serial, jobs = (
            sum(f(o) for o in traced.values()) for f in (lambda o: o.serial, lambda o: len(o.jobs))
        )
        print(f"{1e6 * whole:.0f} µs projected, of which {1e6 * serial:.0f} serial; {jobs} jobs")


if __name__ == "__main__":
    main()
