"""Two layers of DeepSeek-V3's shapes, on a GPU with its experts on this host's cores."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.slice_oracle import Oracle
from benchmarks.gpu.targets import verdict
from benchmarks.gpu.timing import Ceilings, each_alone, host_seconds
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.kv import read_values
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.workers import InProcessWorker
from moeray.workers.gpu.hybrid import relay_all
from moeray.workers.gpu.timing import stream_all
from moeray.workers.load import load_model
from moeray.workers.machine.cards import find_card
from moeray.workers.models.step import Span
from moeray.workers.planning.planner import make_plan
from moeray.workers.planning.rates import Rates, Speeds
from tests.support.oracle import INT8_LIMITS, top5_errors

random = np.random.default_rng(0)


def measure(scale: Scale, path: Path) -> Iterator[str]:
    bench = Bench(scale, path)
    yield from [str(bench.ceilings), ""]
    yield f"- Experts run on {len(bench.shard.threads.cpus)} {bench.shard.threads.isa} threads."
    yield f"- Attention is {bench.card.ops.attention.kernels}'s."
    yield f"- Streaming starts at {bench.model.stream_from} tokens."
    yield from each_alone(
        bench.record_graphs(),
        bench.prefill(),
        bench.memory(),  # before the profiler and the oracle take some
        bench.logprobs("deep logprobs", scale.context - sum(map(sum, scale.spans.values()))),
        bench.logprobs("logprobs", 0),
        bench.decode(scale.context // 1024),
        bench.decode(scale.context - 1),
    )


def span_of(tokens: list[int], start: int, logits: int = 1) -> Span:
    return Span(tokens, start, range(pages_for(start + len(tokens))), logits)


class Bench:
    def __init__(self, scale: Scale, path: Path) -> None:
        self.scale, self._free = scale, self._free_bytes(scale)
        self.ceilings = Ceilings.measure(scale)
        torch.cuda.empty_cache()
        self.checkpoint, _ = open_checkpoint(path)
        threads = ThreadPool(sorted(os.sched_getaffinity(0)))
        self.shard = ExpertShard(Loader(ShardSlice(self.checkpoint), threads))
        self.plan = make_plan(
            self.checkpoint,
            [20 * 10**9],
            max_context=scale.context,
            hot_experts=0,
            available=1 << 50,
        )
        workers = InProcessWorker(self.shard, for_gpu=True)
        self.model = load_model(self.checkpoint, self.plan, threads, workers, [scale.device])
        [self.card] = self.model.cards

    def record_graphs(self) -> Iterator[str]:
        for size in range(1, GRAPH_TOKENS + 1 if self.scale.real else 2):
            self.model.forward([Span([1], 0, [page]) for page in range(size)])
        yield f"- {len(self.card.ops.graphs)} graphs are recorded."

    def prefill(self) -> Iterator[str]:
        """The whole context, which the later measurements find in the cache."""
        ceilings, capacity = self.ceilings, self.model.capacity
        count = min(max(capacity.step_tokens, capacity.long_step_tokens), self.scale.context)
        speeds = Speeds(1e20, 1, ceilings.memory, ceilings.arithmetic, ceilings.pcie)
        rates = Rates(self.checkpoint, self.plan, speeds)
        depths = range(0, self.scale.context, count)
        for turn, depth in enumerate([0, *depths]):  # the first may compile
            span, began = span_of(self._tokens(count), depth), time.perf_counter()
            self.model.forward([span])
            seconds = (time.perf_counter() - began) / count
            parts = rates.prefill(depth).seconds
            projected, pcie = sum(parts.values()), parts.pop("PCIe", 0)
            bound, cause = max((pcie, "PCIe"), (sum(parts.values()), "arithmetic"))
            if turn in (1, len(depths)):
                yield verdict(
                    "prefill",
                    bound / seconds >= 0.8,
                    f"{count} tokens after {depth}: {1 / seconds:.0f} tokens/s, "
                    f"{bound / seconds:.0%} of the bound by {cause}, "
                    f"{projected / seconds:.0%} of the projection without the CPU's help.",
                )

    def memory(self) -> Iterator[str]:
        """torch gives back nothing that the prefill took."""
        [card], used = self.plan.cards, self._free - self._free_bytes(self.scale)
        yield verdict(
            "memory",
            abs(used / card.used_bytes - 1) <= 0.05,
            f"{used / 1e9:.2f} GB in use, against {card.used_bytes / 1e9:.2f} GB planned. "
            f"Of it, {(used - card.tensor_bytes) / 1e9:.2f} GB is CUDA's.",
        )

    def logprobs(self, target: str, depth: int) -> Iterator[str]:
        """The oracle takes the first `depth` tokens' rows from our cache, and computes the rest."""
        model, ways = self.model, self.scale.spans
        tokens = self._tokens(sum(map(sum, ways.values())))
        pages = [model.read_page(page)["kv"] for page in range(depth // PAGE_TOKENS + 1)]
        past = read_values(np.concatenate(pages, axis=1)[:, :depth])
        expected = Oracle(self.checkpoint, self.shard, self.card.ops).logprobs(tokens, past)
        at = 0
        for way, chunks in ways.items():
            self.card.experts.team.divide = (
                partial(stream_all, 0) if way == "streamed" else relay_all
            )
            errors = []
            for count in chunks:
                rows = min(count, model.capacity.step_logits)
                logits = model.forward([span_of(tokens[at : at + count], depth + at, rows)])
                at += count
                errors.append(top5_errors(expected[at - rows : at], logits))
            found = np.percentile(np.concatenate(errors), [50, 95])
            figures = (
                f"After {depth}, {way}: median {found[0]:.4f}, 95th percentile {found[1]:.4f}."
            )
            yield verdict(target, bool(all(found <= INT8_LIMITS)), figures)

    def decode(self, position: int) -> Iterator[str]:
        steps, experts = self.scale.runs, self._expert_seconds()
        spans = itertools.cycle([span_of([token], position) for token in self._tokens(999)])

        def step() -> None:
            self.model.forward([next(spans)])

        seconds = host_seconds(step, steps)
        activity = getattr(torch.profiler.ProfilerActivity, self.card.ops.device.type.upper())
        with torch.profiler.profile(activities=[activity]) as profile:
            for _ in range(steps):
                step()
        by_kernel = Counter({e.key: e.self_device_time_total for e in profile.key_averages()})
        del by_kernel["collect"]  # it waits for the experts
        kernels = by_kernel.total() / steps / 1e6
        yield verdict(
            "decode",
            seconds <= 1.15 * (experts + kernels),
            f"At token {position}: {seconds * 1e3:.2f} ms, against {experts * 1e3:.2f} ms of "
            f"experts and {kernels * 1e3:.2f} ms of GPU kernels.",
        )
        most = by_kernel.most_common(8)
        yield "  " + ", ".join(f"{name[:24]} {us / steps:.0f} µs" for name, us in most)

    def _expert_seconds(self) -> float:
        spec, shard = self.model.spec, self.shard
        hidden = random.standard_normal((1, spec.hidden), np.float32)
        weights, out = np.ones((1, spec.routing.active), np.float32), np.empty_like(hidden)
        every = np.arange(spec.routing.experts, dtype=np.int32)
        ids = itertools.cycle([random.permutation(every)[None, : weights.size] for _ in range(999)])
        return host_seconds(
            lambda: [shard.compute(i, hidden, next(ids), weights, out) for i in spec.expert_layers],
            self.scale.runs,
        )

    def _tokens(self, count: int) -> list[int]:
        return random.integers(self.model.spec.vocab_size, size=count).tolist()

    @staticmethod
    def _free_bytes(scale: Scale) -> int:
        return find_card(0).free_bytes if scale.real else 0
