"""What it costs to reach the experts, and what a second worker or overlap gains. Needs no Ray.

It takes two cores, which should be otherwise idle. The things compared take turns, and each figure
is the median of their turns. All but `overlap` want make_model.py's v3-slice.
"""

import argparse
import itertools
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.expert_workers import LOOPBACK, STEP_TOKENS, Worker, by_tcp
from moeray.kernels._native import HEADER_BYTES
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.mailbox import MailboxExperts
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_model
from moeray.workers.models.experts import Experts
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan

Call: TypeAlias = tuple[int, Any, Any, Any]
Turn: TypeAlias = Callable[[], float]  # takes one measurement, in seconds

CPUS = sorted(os.sched_getaffinity(0))[:2]
HELD = 32  # experts of one layer: far more than a cache holds
THIN_WIDTH = 256
random = np.random.default_rng(0)


def medians(turns: Mapping[Any, Turn], seconds: float) -> dict[Any, float]:
    """The first round only warms up."""
    taken, end = defaultdict(list), time.monotonic() + seconds
    for round in itertools.count():
        for name, turn in turns.items():
            taken[name].append(turn())
        if round >= 3 and time.monotonic() > end:
            break
    return {name: float(np.median(times[1:])) for name, times in taken.items()}


def make_call(checkpoint: Checkpoint, tokens: int, active: int | None = None) -> Call:
    """Each token chooses `active` of the HELD experts."""
    spec = checkpoint.spec
    ids = np.argsort(random.random((tokens, HELD)))[:, : spec.routing.active].astype(np.int32)
    ids[:, active or spec.routing.active :] = -1
    hidden = random.standard_normal((tokens, spec.hidden), np.float32)
    return spec.expert_layers[0], hidden, ids, np.ones(ids.shape, np.float32)


def start_worker(checkpoint: Checkpoint, cpu: int, **share: Any) -> Worker:
    share = {"experts": range(HELD), "layers": checkpoint.spec.expert_layers[:1], **share}
    return Worker(checkpoint, cpu, **share)


def thinned(checkpoint: Checkpoint) -> Checkpoint:
    """With experts so narrow that one core takes as long over one as a server does over a layer."""
    tensors = dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        if is_routed(name):
            tensors[name] = replace(tensor, **{"columns" if "down" in name else "rows": THIN_WIDTH})
    return replace(checkpoint, tensors=tensors)


def step(threads: ThreadPool, experts: Experts, calls: list[Call]) -> Turn:
    """Seconds per call, replayed as the decoder replays them."""
    out = np.empty_like(calls[0][1])
    program = threads.record(lambda: [(experts.submit(*call), experts.wait(out)) for call in calls])

    def turn() -> float:
        began = time.perf_counter()
        threads.run(program)
        return (time.perf_counter() - began) / len(calls)

    return turn


def beyond_compute(
    worker: Worker, threads: ThreadPool, experts: Experts, calls: list[Call]
) -> Turn:
    whole = step(threads, experts, calls)

    def turn() -> float:
        before, taken = worker.call("computing_seconds"), whole()
        return taken - (worker.call("computing_seconds") - before) / len(calls)

    return turn


def echo(worker: Worker, call: Call, count: int, computes: bool) -> Turn:
    """A bare socket's round trip with the same bytes, less any computing in between."""
    asked = bytes(HEADER_BYTES + sum(array.nbytes for array in call[1:]))
    reply = np.empty((HEADER_BYTES + call[1].nbytes) // 8)
    port = worker.call("echo", len(asked), reply.nbytes, call if computes else None)
    peer = socket.create_connection((LOOPBACK, port))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def turn() -> float:
        began = time.perf_counter()
        for _ in range(count):
            peer.sendall(asked)
            peer.recv_into(reply, reply.nbytes, socket.MSG_WAITALL)
            began += reply[0]
        return (time.perf_counter() - began) / count

    return turn


def hop_seconds(
    checkpoint: Checkpoint, seconds: float, tokens: int = 1, active: int | None = None
) -> dict[str, float]:
    """The caller has one core, and the worker the other."""
    worker, threads = start_worker(checkpoint, CPUS[0], shares_cores=False), ThreadPool(CPUS[1:])
    calls = [make_call(checkpoint, tokens, active) for _ in range(max(1, 16 // tokens))]
    mailbox = MailboxExperts([worker.mailbox], 0, 0, threads, shares_cores=False)
    tcp = by_tcp(checkpoint, threads, {worker: range(HELD)})
    os.sched_setaffinity(0, CPUS[1:])
    turns = {
        "compute": step(threads, mailbox, calls),
        "mailbox": beyond_compute(worker, threads, mailbox, calls),
        "tcp": beyond_compute(worker, threads, tcp, calls),
        "echo": echo(worker, calls[0], len(calls), computes=True),
        "bare echo": echo(worker, calls[0], len(calls), computes=False),
    }
    found = medians(turns, seconds)
    os.sched_setaffinity(0, CPUS)
    return found | {"compute": found["compute"] - found["mailbox"]}


def hop(checkpoint: Checkpoint, seconds: float) -> Iterator[str]:
    yield "| Work, in µs | Compute | Mailbox | TCP | Echo | TCP over echo | Echo with no work |"
    yield "|---" * 7 + "|"
    thin = thinned(checkpoint)
    for name, (model, tokens, active) in {
        "1 token, one thin expert": (thin, 1, 1),
        "1 token, four thin experts": (thin, 1, 4),
        "1 token, eight whole experts": (checkpoint, 1, None),
        "512 tokens, one thin expert each": (thin, 512, 1),
    }.items():
        s = hop_seconds(model, seconds / 4, tokens, active)
        row = s["compute"], s["mailbox"], s["tcp"], s["echo"], s["tcp"] - s["echo"], s["bare echo"]
        yield f"| {name} | " + " | ".join(f"{1e6 * value:,.0f}" for value in row) + " |"


def workers(checkpoint: Checkpoint, seconds: float) -> Iterator[str]:
    """The caller shares the workers' cores."""
    threads, everything = ThreadPool(CPUS[1:]), range(HELD)
    one, replica = (start_worker(checkpoint, cpu) for cpu in CPUS)
    slices = [start_worker(checkpoint, cpu, index=i, count=2) for i, cpu in enumerate(CPUS)]
    first = start_worker(checkpoint, CPUS[0], index=0, count=2)
    sibling = start_worker(checkpoint, CPUS[1], index=1, count=2)
    first.call("attach", [sibling.mailbox])
    ways = {
        "One worker, by mailbox": MailboxExperts([one.mailbox], 0, 0, threads, True),
        "Two slices, by mailbox": MailboxExperts([s.mailbox for s in slices], 0, 0, threads, True),
        "One host of two slices": by_tcp(checkpoint, threads, {first: everything}),
        "Two hosts, half the experts each": by_tcp(
            checkpoint, threads, {one: everything[::2], replica: everything[1::2]}
        ),
        "Two hosts, replicas": by_tcp(checkpoint, threads, {one: everything, replica: everything}),
    }
    sizes = {1: 16, 64: 1}  # tokens, and calls in a turn
    calls = {n: [make_call(checkpoint, n) for _ in range(count)] for n, count in sizes.items()}
    turns = {(way, n): step(threads, ways[way], calls[n]) for n in sizes for way in ways}
    found, base = medians(turns, seconds), next(iter(ways))
    yield "| Workers | " + " | ".join(f"{n} token(s), ms | Gain" for n in sizes) + " |"
    yield "|---" * (1 + 2 * len(sizes)) + "|"
    for way in ways:
        cells = (f"{1e3 * found[way, n]:.1f} | {found[base, n] / found[way, n]:.2f}" for n in sizes)
        yield f"| {way} | " + " | ".join(cells) + " |"


def overlap(checkpoint: Checkpoint, seconds: float) -> Iterator[str]:
    """Attention has one core, and a host of all the experts the other."""
    spec, threads = checkpoint.spec, ThreadPool(CPUS[1:])
    worker = Worker(checkpoint, CPUS[0], shares_cores=False)
    experts = by_tcp(checkpoint, threads, {worker: range(spec.routing.experts)})
    model = load_model(checkpoint, Plan(Capacity(64, STEP_TOKENS)), threads, ExpertWorkers(experts))

    def forward(streams: int, tokens: int, halves: bool) -> Turn:
        pages = pages_for(tokens)
        prompts = random.integers(300, min(spec.vocab_size, 4000), (streams, tokens)).tolist()
        spans = [Span(p, 0, range(i * pages, (i + 1) * pages)) for i, p in enumerate(prompts)]

        def turn() -> float:
            model.overlap_from = 2 if halves else STEP_TOKENS + 1
            began = time.perf_counter()
            model.forward(spans)
            return time.perf_counter() - began

        return turn

    yield from ("| Step | Whole, ms | In halves, ms | Gain |", "|---|---|---|---|")
    steps = {f"{n} streams": (n, 1) for n in (2, 4, 8, 16, 32, 64)}
    steps |= {f"{n} prompt tokens": (1, n) for n in (16, 64, 256)}
    for name, shape in steps.items():
        turns = {halves: forward(*shape, halves) for halves in (False, True)}
        whole, halved = medians(turns, seconds / len(steps)).values()
        yield f"| {name} | {1e3 * whole:,.0f} | {1e3 * halved:,.0f} | {whole / halved:.2f} |"


def moving(checkpoint: Checkpoint, seconds: float) -> Iterator[str]:
    """Calls for one token follow one another, while their host loads as many experts again."""
    worker, threads = start_worker(checkpoint, CPUS[0]), ThreadPool(CPUS[1:])
    turn = step(
        threads, by_tcp(checkpoint, threads, {worker: range(HELD)}), [make_call(checkpoint, 1)]
    )
    taken: dict[str, list[float]] = {"Idle": [], "Loading": []}
    end = time.monotonic() + seconds
    with ThreadPoolExecutor() as thread:
        while time.monotonic() < end:
            worker.call("hold", range(HELD))
            taken["Idle"] += [turn() for _ in range(HELD)]
            loading = thread.submit(worker.call, "hold", range(2 * HELD))
            while not loading.done():
                taken["Loading"].append(turn())
    yield from ("| The host is | Mean call, ms | Longest, ms |", "|---|---|---|")
    for state, times in taken.items():
        yield f"| {state} | {1e3 * np.mean(times):.1f} | {1e3 * max(times):.1f} |"


def main() -> None:
    figures = {figure.__name__: figure for figure in (hop, workers, overlap, moving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    for line in figures[args.figure](open_checkpoint(args.model)[0], args.seconds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
