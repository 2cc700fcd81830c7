"""A PROJECTION of DeepSeek-V3 on 1 to 16 expert hosts, from what two cores can measure.

It measures the TCP channel and one core's experts on make_model's v3-slice. The flags describe
the hosts and the network, which are assumed. Routing is even, with no replicas and no overlap.
"""

import argparse
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.expert_workers import LOOPBACK, Call, Worker, replayed
from benchmarks.turns import in_turns, timed
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.shard import expert_bytes
from moeray.workers.experts.tcp.client import Table, TcpExperts
from moeray.workers.spec import ModelSpec

EXPERT_LAYERS = 58
HOSTS = range(1, 17)
SHOWN = 1, 2, 3, 4, 6, 8, 12, 16
STEPS = {"1 stream": 1, "32 streams": 32, "Prefill": 1024}  # by their tokens
WORTHWHILE = 1.05  # the least gain for which a host counts as adding speed
SIMULATED_TOKENS = 16_384
BATCH, BULK = 64, 512  # tokens: the first gives each expert 16, as a prefill step does or more
HELD = 32  # experts of one layer: far more than a cache holds
THIN_WIDTH = 256
CPUS = sorted(os.sched_getaffinity(0))[:2]


@dataclass(frozen=True)
class Costs:
    """In bytes and seconds."""

    expert: int  # of one layer
    hop: float  # to one host and back, beyond its computing
    further_host: float  # that the caller spends on each other one
    wire_rate: float
    memory_rate: float  # of a host
    pair: float  # a host's arithmetic for one token at one expert


def thinned(checkpoint: Checkpoint) -> Checkpoint:
    """With experts so narrow that one core takes as long over one as a server does over a layer."""
    tensors = dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        if is_routed(name):
            tensors[name] = replace(tensor, **{"columns" if "down" in name else "rows": THIN_WIDTH})
    return replace(checkpoint, tensors=tensors)


def random_call(spec: ModelSpec, tokens: int, active: int) -> Call:
    """Each token chooses `active` of the HELD experts."""
    random = np.random.default_rng()
    ids = np.argsort(random.random((tokens, HELD)))[:, : spec.routing.active].astype(np.int32)
    ids[:, active:] = -1
    hidden = random.standard_normal((tokens, spec.hidden), np.float32)
    return spec.expert_layers[0], hidden, ids, np.ones(ids.shape, np.float32)


def hop_seconds(checkpoint: Checkpoint, seconds: float, tokens: int, active: int) -> list[float]:
    """The medians of a host's computing, of what TCP adds, and of a bare echo of one token."""
    spec, threads = checkpoint.spec, ThreadPool(CPUS[1:])
    worker, experts = Worker(checkpoint, CPUS[:1], range(HELD)), TcpExperts(spec, invariant=False)
    holders = [["host"] * (expert < HELD) for expert in range(spec.routing.experts)]
    experts.follow(Table(0, {"host": worker.call("host")}, holders))
    calls = [random_call(spec, tokens, active) for _ in range(max(1, 16 // tokens))]
    whole, token = replayed(threads, experts.on(threads), calls), bytes(4 * spec.hidden)
    peer = socket.create_connection((LOOPBACK, worker.call("echo", len(token))))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def hop() -> tuple[float, float]:
        before, taken = worker.call("computing_seconds"), whole()
        computing = (worker.call("computing_seconds") - before) / len(calls)
        return computing, taken - computing

    def echo() -> None:
        peer.sendall(token)
        peer.recv(len(token), socket.MSG_WAITALL)

    found = in_turns({"hop": hop, "echo": lambda: [timed(echo) for _ in range(16)]}, 4, seconds)
    return [*np.median(found["hop"], axis=0), np.median(found["echo"])]


def measure(checkpoint: Checkpoint, args: argparse.Namespace) -> Costs:
    """The caller has one core, and the host the other."""
    os.sched_setaffinity(0, CPUS[1:])
    spec, seconds, thin = checkpoint.spec, args.seconds / 4, thinned(checkpoint)
    expert, active = expert_bytes(checkpoint, None, spec.expert_layers[:1]), spec.routing.active
    _, hop, echo = hop_seconds(thin, seconds, 1, 4)
    channel_rate = 2 * 4 * spec.hidden * BULK / hop_seconds(thin, seconds, BULK, 1)[1]
    core_rate = active * expert / hop_seconds(checkpoint, seconds, 1, active)[0]
    core_pair = hop_seconds(checkpoint, seconds, BATCH, active)[0] / (BATCH * active)
    print(
        f"Measured: a hop {1e6 * hop:.0f} µs, a bare echo {1e6 * echo:.0f} "
        f"µs, the channel {channel_rate / 1e9:.1f} GB/s. One core reads experts at "
        f"{core_rate / 1e9:.1f} GB/s, and takes {1e6 * core_pair:.0f} µs a pair in a batch."
    )
    return Costs(
        expert=expert,
        hop=hop + args.round_trip / 1e6,
        further_host=echo / 2,  # one end's sending and receiving
        wire_rate=min(channel_rate, args.link * 1e9 / 8),
        memory_rate=min(core_rate * args.cores, args.bandwidth * 1e9),
        pair=core_pair / args.cores,
    )


def layer_seconds(spec: ModelSpec, costs: Costs, hosts: int, tokens: int) -> tuple[float, float]:
    """The busiest host's computing, and the time on the caller's link. Means over random steps."""
    draws = np.random.default_rng(0).random((SIMULATED_TOKENS, spec.routing.experts))
    ids = draws.argpartition(spec.routing.active)[:, : spec.routing.active]
    chosen = np.zeros(draws.shape, np.float32)
    np.put_along_axis(chosen, ids, 1, axis=1)
    chosen = chosen.reshape(-1, tokens, spec.routing.experts)
    holds = np.eye(hosts, dtype=np.float32)[np.arange(spec.routing.experts) % hosts]

    pairs = chosen @ holds  # by step, token and host
    reading = chosen.max(axis=1) @ holds * costs.expert / costs.memory_rate
    computing = np.maximum(reading, pairs.sum(axis=1) * costs.pair).max(axis=1)
    rows, called = (pairs > 0).sum(axis=(1, 2)), pairs.any(axis=1).sum(axis=1)
    carrying = 2 * 4 * spec.hidden * rows / costs.wire_rate
    return computing.mean(), (costs.hop + (called - 1) * costs.further_host + carrying).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cores", type=int, default=32, help="of a host")
    parser.add_argument("--bandwidth", type=float, default=200, help="of a host's memory, GB/s")
    parser.add_argument("--link", type=float, default=25, help="of the attention worker, Gbit/s")
    parser.add_argument("--round-trip", type=float, default=30, help="the network's own, in µs")
    parser.add_argument("--attention", type=float, default=15, help="ms per decode step")
    parser.add_argument("--seconds", type=float, default=20, help="of measuring")
    args = parser.parse_args()
    checkpoint, _ = open_checkpoint(args.model)
    spec, costs = checkpoint.spec, measure(checkpoint, args)

    rates, on_wire = {}, {}
    for name, tokens in STEPS.items():
        attention = 0 if name == "Prefill" else args.attention / 1e3
        for hosts in HOSTS:
            computing, wire = layer_seconds(spec, costs, hosts, tokens)
            step = attention + EXPERT_LAYERS * (computing + wire)
            rates[name, hosts], on_wire[name, hosts] = tokens / step, EXPERT_LAYERS * wire / step

    print("Projected tokens per second, and the share of a step that is transport:\n")
    print("| Hosts | GB of experts on each | " + " | ".join(STEPS) + " |")
    print("|---" * (2 + len(STEPS)) + "|")
    for hosts in SHOWN:
        held = -(-spec.routing.experts // hosts) * EXPERT_LAYERS * costs.expert
        cells = (f"{rates[name, hosts]:.1f} ({on_wire[name, hosts]:.0%})" for name in STEPS)
        print(f"| {hosts} | {held / 1e9:.0f} | " + " | ".join(cells) + " |")
    print()
    for name in STEPS:
        enough = (n for n in HOSTS[:-1] if rates[name, n + 1] < WORTHWHILE * rates[name, n])
        print(f"{name}: beyond {next(enough, HOSTS[-1])} hosts, one more gains under 5%.")


if __name__ == "__main__":
    main()
