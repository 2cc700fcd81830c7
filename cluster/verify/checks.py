"""Each path's logits, beside those of the plain one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moeray.cluster.planning.config import ServerConfig
from moeray.cluster.verify import paths
from moeray.cluster.verify.losses import Trial
from moeray.cluster.verify.paths import PathFailed, Script
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.isa import ISAS
from moeray.workers.engine.sampling import Floats, logprobs
from moeray.workers.errors import ExpertsUnavailable, UserError
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.experts.paged import open_shard
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity, Model

# In nats. With 8-bit activations, a mere change in the order of a sum can reach a third of these.
MEDIAN_LIMIT = 0.3
P95_LIMIT = 1.5
SHARDS = 2
HEADING = f"{'Path':<16}{'Median':>8}{'95th':>8}"


@dataclass(frozen=True)
class Verdict:
    path: str
    median: float = np.nan
    p95: float = np.nan
    failure: str | None = None

    @property
    def agrees(self) -> bool:
        return self.failure is None

    def __str__(self) -> str:
        outcome = "ok" if self.agrees else f"FAILED: {self.failure}"
        return f"{self.path:<16}{self.median:>8.4f}{self.p95:>8.4f}  {outcome}"


def judge(path: str, expected: Floats, run: Callable[[], Floats], exact: bool = False) -> Verdict:
    """By the logprobs of the five likeliest tokens at each position."""
    try:
        found = run()
    except (PathFailed, ExpertsUnavailable) as error:
        return Verdict(path, failure=str(error))
    if not np.isfinite(found).all():
        return Verdict(path, failure="NaN or infinite logits")
    errors = [
        abs(logprobs(ours, token, 0)[0] - logprob)
        for theirs, ours in zip(expected, found, strict=True)
        for token, logprob in logprobs(theirs, 0, 5)[1]
    ]
    median, p95 = np.percentile(errors, [50, 95]).tolist()
    if median > MEDIAN_LIMIT or p95 > P95_LIMIT:
        return Verdict(path, median, p95, "differs")
    if exact and not np.array_equal(expected, found):
        return Verdict(path, median, p95, "not the same bits")
    return Verdict(path, median, p95)


def verify(
    config: ServerConfig, threads: ThreadPool, script: Script, on_gpu: ServerConfig | None = None
) -> Iterator[Verdict]:
    """Holds one copy of the weights at a time, so it loads them again for some paths."""
    checkpoint, quantize = config.checkpoint, config.plan.quantize
    load = partial(_load, config, paths.capacity_for(script, config.settings.kv_dtype))
    model = load(threads)
    expected = paths.plain(model, script)
    if not np.isfinite(expected).all():
        raise UserError("The plain path gives NaN or infinite logits. Check the model's files.")
    for path in paths.ENGINE_PATHS:
        yield judge(path.__name__, expected, partial(path, model, script), exact=threads.invariant)
    del model

    def split_experts() -> Floats:
        with ExitStack() as stack:
            addresses = []
            for index in range(SHARDS):
                share = ShardSlice(checkpoint, index, SHARDS, quantize)
                loader = Loader(share, ThreadPool(threads.cpus, threads.isa))
                shard = open_shard(loader, checkpoint.spec.expert_layers, config.plan.paging())
                shard.load()
                server = MailboxServer(shard, clients=1, placement=0)
                stack.callback(server.close)
                addresses.append(server.address)
            own = ThreadPool(threads.cpus, threads.isa, threads.invariant)
            experts = MailboxExperts(addresses, 0, 0, own, shares_cores=True)
            model = load(own, ExpertWorkers(experts))
            return paths.chunked(model, script)  # whole steps outgrow a mailbox

    def on(isa: str) -> Floats:
        if (other := ThreadPool(threads.cpus, isa)).isa != isa:
            raise PathFailed("its kernels failed their check at start-up")
        return paths.plain(load(other), script)

    if checkpoint.spec.expert_layers:
        yield judge("split experts", expected, split_experts)
    for isa in ISAS:
        if isa != threads.isa:
            yield judge(isa, expected, partial(on, isa))
    if on_gpu:
        model = _load(on_gpu, on_gpu.plan.capacity, threads)
        for path in (paths.plain, *paths.ENGINE_PATHS):
            yield judge(f"gpu {path.__name__}", expected, partial(path, model, script))


def trial(config: ServerConfig, threads: ThreadPool, text: Sequence[int]) -> Trial:
    """On the device that would serve it."""
    return Trial.of(_load(config, config.plan.capacity, threads), text)


def _load(
    config: ServerConfig,
    capacity: Capacity,
    threads: ThreadPool,
    workers: ExpertWorkers | None = None,
) -> Model:
    plan = replace(config.plan, capacity=capacity)
    return load_model(config.checkpoint, plan, threads, workers, config.settings.devices(0))
