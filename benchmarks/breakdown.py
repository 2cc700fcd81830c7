"""Where a step's time goes, with each part beside its ceiling. Needs no Ray.

A part is timed by replaying a step with only that part's operations, so every layer then chooses
the experts that the last one chose. Transport is what the mailbox adds to a whole step. The parts
take turns, each figure is a median, and the machine should be otherwise idle.
"""

import argparse
import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import in_turns, timed
from moeray.kernels.ceilings import ceilings
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_model
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.demands import Demands, Matrices
from moeray.workers.planning.plan import Plan

PARTS = {
    "Experts": (),
    "Projections": ("project", "project_groups", "mlp"),
    "Attention": (
        *("attend_grouped", "attend_latent", "attend_sparse", "attend_groups", "attend_window"),
        *("choose", "choose_rows", "choose_blocks", "compress"),
    ),
    "Recurrence": ("convolve", "delta_rule", "remember"),
    "Norms, rope, routing": (
        *("embed", "gather", "add", "add_bias", "rms_norm", "layer_norm"),
        *("route", "rotate", "store", "gate", "gate_by_dot", "gate_by_match"),
        *("route_by_token", "sum_streams", "add_to_streams", "weigh_streams", "read_streams"),
    ),
}


class Skipped:
    def __getattr__(self, _: str) -> Callable[..., None]:
        return lambda *_: None


def variant(model: Decoder, threads: ThreadPool, experts: Any, parts: list[str]) -> Decoder:
    """Shares the model's weights and buffers."""
    other = copy.copy(model)
    other.ops, other.experts = CpuOps(threads), experts if "Experts" in parts else Skipped()
    for part in PARTS.keys() - parts:
        for name in PARTS[part]:
            setattr(other.ops, name, lambda *_: None)
    return other


def least_work(needs: Demands, tokens: int, depth: int) -> dict[str, tuple[float, float]]:
    """By part: the bytes that a step must read, and its operations."""
    experts, head = needs.experts, needs.head
    up = needs.matrices(lambda name: name.endswith(("attn_k_b", "attn_v_b", "attn_kv_b")))
    others = Matrices(needs.others.nbytes - up.nbytes, needs.others.operations - up.operations)
    # A 16-bit operation costs two of 8 bits.
    attending = 2 * needs.attention_operations(depth + tokens // 2, expanded=tokens > 1)
    return {
        "Experts": (experts.nbytes * needs.touched(tokens), tokens * experts.operations),
        "Projections": (others.nbytes + head.nbytes, tokens * others.operations + head.operations),
        "Attention": (up.nbytes + needs.state_bytes(depth), tokens * (up.operations + attending)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 1024], help="in a step")
    parser.add_argument("--depth", type=int, default=64, help="tokens before them")
    parser.add_argument("--seconds", type=float, default=20, help="for each size of step")
    args = parser.parse_args()

    checkpoint, _ = open_checkpoint(args.model)
    if checkpoint.spec.has_sequence_state:
        args.depth = 0  # the only position at which a slot can start again and again
    cpus = sorted(os.sched_getaffinity(0))
    threads, length = ThreadPool(cpus), args.depth + max(args.tokens)
    read, multiply = ceilings(threads)
    print(f"{threads.isa}: {read / 1e9:.1f} GB/s read, {multiply / 1e9:.0f} GOP/s")
    shard, pages = ExpertShard(Loader(ShardSlice(checkpoint), threads)), range(pages_for(length))
    capacity = Capacity(len(pages), length, step_tokens=max(args.tokens))
    model = load_model(checkpoint, Plan(capacity), threads, ExpertWorkers(InProcessExperts(shard)))
    for page in pages:  # unwritten pages would all be one page of zeros, which the CPU caches
        model.write_page(page, model.read_page(page))
    remote = copy.copy(shard)
    remote.threads = ThreadPool(cpus)
    server = MailboxServer(remote, 1, 0)
    mailbox = MailboxExperts([server.address], 0, 0, threads, True, InProcessExperts(shard))
    variants = {"Whole": model, "Mailbox": variant(model, threads, mailbox, list(PARTS))}
    variants |= {part: variant(model, threads, model.experts, [part]) for part in PARTS}
    variants["Python"] = variant(model, threads, None, [])

    random = np.random.default_rng(0)

    def milliseconds(decoder: Decoder, tokens: int) -> float:
        text = random.integers(300, 4000, args.depth + tokens).tolist()
        span = Span(text[args.depth :], args.depth, pages, text=text)
        return 1e3 * timed(decoder.forward, [span]) / tokens

    for tokens in args.tokens:
        works = {name: partial(milliseconds, each, tokens) for name, each in variants.items()}
        times = in_turns(works, 1, args.seconds)
        python = np.median(times["Python"])
        print(f"\n| Steps of {tokens} | ms per token | Ceiling |\n|---|---|---|")
        least = least_work(Demands(checkpoint), tokens, args.depth)
        for part in PARTS:
            ceiling = 1e3 * max(np.divide(least.get(part, 0), (read, multiply))) / tokens
            print(f"| {part} | {np.median(times[part]) - python:.3f} | {ceiling:.3f} |")
        transport = np.median(np.subtract(times["Mailbox"], times["Whole"]))
        print(f"| Transport | {transport:.3f} | |\n| Python, in the decoder | {python:.3f} | |")
        print(f"| Whole step, without transport | {np.median(times['Whole']):.3f} | |")


if __name__ == "__main__":
    main()
