"""Two layers of DeepSeek-V3's shapes, on a GPU with its experts on this host's cores."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.slice_oracle import reference_logprobs
from benchmarks.gpu.timing import Ceilings, host_seconds
from moeray.kernels.cpu import Pool
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.expert_shard import ExpertShard
from moeray.workers.gpu.hosts import LocalHost
from moeray.workers.gpu.model import GpuDecoder, load_gpu_model
from moeray.workers.gpu.plan import GpuPlan, plan_gpu
from moeray.workers.models.step import Span
from moeray.workers.rates import Rates, Speeds
from tests.support.oracle import top5_errors

CONTEXT = 131_072
PAGES = range(CONTEXT // PAGE_TOKENS)
random = np.random.default_rng(0)


def measure(path: Path, ceilings: Ceilings) -> Iterator[str]:
    checkpoint, _ = open_checkpoint(path)
    torch.cuda.empty_cache()
    pool = Pool(sorted(os.sched_getaffinity(0)))
    shard = ExpertShard(checkpoint, pool)
    plan = plan_gpu(checkpoint, 20 * 10**9, max_context=CONTEXT, hot_experts=0, available=1 << 50)
    model = load_gpu_model(checkpoint, plan, "cuda:0", pool, LocalHost(shard))
    model.warm_up()
    yield from [str(ceilings), "", f"- Experts run on {len(pool.cpus)} {pool.isa} threads."]
    yield f"- Streaming starts at {model.experts.stream_from} tokens."
    yield from decode(model, shard)
    speeds = Speeds(1, 1, ceilings.memory, ceilings.arithmetic, ceilings.pcie)
    yield from prefill(model, Rates(checkpoint, None, plan, speeds))
    yield memory(model, plan)

    prompt = tokens(model, 160)
    expected = reference_logprobs(checkpoint, shard, model.ops, prompt)
    model.experts.stream_from = 64
    ways = {"streamed": [64], "relayed": [48], "graphs": [1] * 48}
    starts = itertools.accumulate(itertools.chain([0], *ways.values()))
    for way, chunks in ways.items():
        spans = [
            Span(prompt[at : at + n], at, PAGES, n) for n, at in zip(chunks, starts, strict=False)
        ]
        logits = np.concatenate([model.forward([span]).copy() for span in spans])
        errors = top5_errors(expected[spans[0].start :][: len(logits)], logits)
        median, high = np.percentile(errors, [50, 95])
        yield f"- Logprob error, {way}: median {median:.4f}, 95th percentile {high:.4f}."


def tokens(model: GpuDecoder, count: int) -> list[int]:
    return random.integers(model.spec.vocab_size, size=count).tolist()


def decode(model: GpuDecoder, shard: ExpertShard) -> Iterator[str]:
    spec, steps = model.spec, 100
    hidden = random.standard_normal((1, spec.hidden), np.float32)
    weights, out = np.ones((1, spec.routing.active), np.float32), np.empty_like(hidden)
    every = np.arange(spec.routing.experts, dtype=np.int32)
    choices = itertools.cycle([random.permutation(every)[None, : weights.size] for _ in range(999)])
    expert_seconds = host_seconds(
        lambda: [shard.compute(i, hidden, next(choices), weights, out) for i in spec.expert_layers],
        steps,
    )
    for position in (100, CONTEXT - 1):
        spans = itertools.cycle(
            [
                [Span([t], position, PAGES[: position // PAGE_TOKENS + 1])]
                for t in tokens(model, 999)
            ]
        )

        def step(spans: Iterator[list[Span]] = spans) -> None:
            model.forward(next(spans))

        seconds = host_seconds(step, steps)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            host_seconds(step, steps - 1)
        by_kernel = Counter({e.key: e.self_device_time_total for e in profile.key_averages()})
        del by_kernel["collect"]  # it waits for the experts
        kernel_seconds = by_kernel.total() / steps / 1e6
        yield (
            f"- Decode at token {position}: {seconds * 1e3:.2f} ms, against "
            f"{expert_seconds * 1e3:.2f} ms of experts and {kernel_seconds * 1e3:.2f} ms of GPU "
            f"kernels: {seconds / (expert_seconds + kernel_seconds) - 1:+.0%}."
        )
        yield "  " + ", ".join(
            f"{k[:24]} {us / steps:.0f} µs" for k, us in by_kernel.most_common(8)
        )


def prefill(model: GpuDecoder, rates: Rates) -> Iterator[str]:
    count = model.capacity.step_tokens
    for depth in (0, CONTEXT - count):
        span = Span(tokens(model, count), depth, PAGES[: (depth + count) // PAGE_TOKENS])
        seconds = host_seconds(lambda span=span: model.forward([span]), 1 if depth else 3) / count
        parts = rates.prefill(depth).seconds
        pcie = parts.pop("PCIe", 0)
        bound = max(pcie, sum(parts.values()))
        yield (
            f"- Prefill of {count} tokens after {depth}: {1 / seconds:.0f} tokens/s, "
            f"{bound / seconds:.0%} of the bound by {'PCIe' if bound == pcie else 'arithmetic'}."
        )


def memory(model: GpuDecoder, plan: GpuPlan) -> str:
    """After the longest prefill, and with every graph recorded. torch returns none of it."""
    for size in range(1, GRAPH_TOKENS + 1):
        model.forward([Span([1], 0, [page]) for page in range(size)])
    free, total = torch.cuda.mem_get_info()
    used, planned = total - free, plan.gpu_bytes - plan.spare_bytes
    return (
        f"- GPU memory in use: {used / 1e9:.2f} GB, against {planned / 1e9:.2f} GB planned: "
        f"{used / planned - 1:+.1%}. Of it, {(used - plan.tensor_bytes) / 1e9:.2f} GB is CUDA's."
    )
