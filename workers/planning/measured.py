"""What the parts of a step cost on this machine: a layer of each kind, timed on blank weights."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from statistics import median_low
from tempfile import NamedTemporaryFile

import numpy as np

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.matrix import Arena, allocate
from moeray.kernels.ops import Tensor, pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.packed import PART_NAMES
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Capacity, Progress, Span
from moeray.workers.planning.cards import cuts
from moeray.workers.planning.plan import Plan
from moeray.workers.spec import MixerSpec

EXPERT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 96, 192)  # at one expert
STEP_TOKENS = (1, 8, 64)
DEPTH = 4096  # what lies beyond is scaled by the mixers' counts of operations
FLUSH_BYTES, THREAD_FLUSH_BYTES = 1 << 30, 16 << 20  # more than the CPUs' caches hold
BACKGROUND_CORES = 0.2  # that Ray and the router take from a running server
MOST_RUNS, ENOUGH_SECONDS = 5, 0.2


class Written(CpuOps):
    """Memory that was never written would all be one page of zeros, which the CPU caches."""

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        (array := super().zeros(shape, dtype)).fill(0)
        return array


class Stopwatch(Written):
    """Times a step's operations from cold caches, as when it is one layer of many."""

    def __init__(self, threads: ThreadPool) -> None:
        super().__init__(threads)
        self.seconds = 0.0
        self._flush = allocate(max(FLUSH_BYTES, THREAD_FLUSH_BYTES * len(threads.cpus)))
        self._flush.fill(1)

    def run(self, key: Hashable, lengths: object, work: Callable[[], None]) -> None:
        self.time(work)

    def time(self, work: Callable[[], None]) -> float:
        program = self.threads.record(work)
        runs: list[float] = []
        while len(runs) < 2 or (len(runs) < MOST_RUNS and sum(runs) < ENOUGH_SECONDS):
            self.threads.read_memory(self._flush)
            began = time.perf_counter()
            self.threads.run(program)
            runs.append(time.perf_counter() - began)
        self.seconds = median_low(runs) * (1 + BACKGROUND_CORES / len(self.threads.cpus))
        return self.seconds


class NoExperts:
    def submit(self, *_: object) -> None:
        pass

    def wait(self, _: object) -> None:
        pass


@dataclass(frozen=True)
class Layers:
    """The times of a run of layers, of which the model has `count`."""

    count: int
    mixers: Sequence[MixerSpec]
    shallow: dict[int, float]  # by a step's tokens
    depth: int
    deep: dict[int, float]  # the same at that depth, for a token and for a full step

    def dense(self, tokens: int) -> float:
        seconds = float(np.interp(tokens, [*self.shallow], [*self.shallow.values()]))
        return seconds * max(tokens / max(self.shallow), 1)

    def attention(self, tokens: int, depth: int) -> float:
        def operations(before: int, step: int) -> int:
            middle = step // 2
            return sum(m.operations(before + middle) - m.operations(middle) for m in self.mixers)

        def scaled(step: int) -> float:
            more = max(self.deep[step] - self.shallow[step], 0)
            return more * operations(depth, step) / max(operations(self.depth, step), 1)

        full = max(self.deep)
        return scaled(1) + (scaled(full) - scaled(1)) * (tokens - 1) / max(full - 1, 1)


class MeasuredCosts:
    """`Costs`. It takes some seconds to make, and reads no weight."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, threads: ThreadPool) -> None:
        self._plan, self._watch, self._spec = plan, Stopwatch(threads), checkpoint.spec
        with blank(checkpoint) as self._blank:
            self._experts = sum(self._time_experts(), np.zeros(len(EXPERT_TOKENS)))
            self._layers = list(self._time_layers()) if plan.cpu_layers or not plan.cards else []

    def experts(self, tokens: int) -> float:
        """Over all the ways in which even routing can share out the tokens."""
        routing, counts = self._spec.routing, np.arange(tokens + 1)
        odds = np.ones(1)
        for _ in range(tokens if self._spec.expert_layers else 0):
            share = routing.active / routing.experts
            odds = np.convolve(odds, [1 - share, share])
        seconds = np.interp(counts, (0, *EXPERT_TOKENS), (0, *self._experts))
        seconds *= np.maximum(counts / EXPERT_TOKENS[-1], 1)
        return float(routing.experts * odds @ seconds[: len(odds)])

    def dense(self, tokens: int) -> float:
        return sum(each.count * each.dense(tokens) for each in self._layers)

    def attention(self, tokens: int, depth: int) -> float:
        return sum(each.count * each.attention(tokens, depth) for each in self._layers)

    def _time_experts(self) -> Iterator[np.ndarray]:
        """For the layers of each mix of formats: one expert id's seconds in them all."""
        spec, kinds = self._spec, defaultdict(list)
        for layer in spec.expert_layers:
            tensors = (self._blank.tensors[f"blk.{layer}.{name}.0"] for name in PART_NAMES)
            kinds[tuple(tensor.format for tensor in tensors)].append(layer)
        for first, *others in kinds.values():
            yield (1 + len(others)) * np.array([*self._time_expert(first)])

    def _time_expert(self, layer: int) -> Iterator[float]:
        spec, held, threads = self._spec, range(self._spec.routing.active), self._watch.threads
        share = ShardSlice(self._blank, quantize=self._plan.quantize)
        shard = ExpertShard(Loader(share, threads, passed=lambda _: None), [layer], held)
        for tokens in EXPERT_TOKENS:
            hidden, out = np.ones((2, tokens, spec.hidden), np.float32)
            ids = np.tile(np.array(held, np.int32), (tokens, 1))
            call = partial(shard.compute, layer, hidden, ids, np.ones(ids.shape, np.float32), out)
            yield self._watch.time(call) / len(held)

    def _time_layers(self) -> Iterator[Layers]:
        spec, kinds = self._spec, defaultdict(list)
        for run in starmap(range, pairwise(cuts(spec))):
            main = [at for at in run if at < spec.main_layers]
            mixers = [(type(spec.mixers[at]), spec.mixers[at].operations(DEPTH)) for at in main]
            kinds[*mixers, *(at in spec.expert_layers for at in main)].append(run)
        for runs in kinds.values():  # the first and the last come with a vocabulary's rows
            yield self._time_run(runs[len(runs) // 2], len(runs))

    def _time_run(self, run: range, count: int) -> Layers:
        watch, planned = self._watch, self._plan.capacity
        full = min(planned.usual_step, math.ceil(planned.context / 2))
        depth = min(DEPTH, planned.context - full)
        pages = range(pages_for(depth + full))
        capacity = Capacity(len(pages), depth + full, full, kv_dtype=planned.kv_dtype, slots=1)
        weights = WeightLoader(
            self._blank, watch, watch.threads, self._plan.quantize, None, Arena().take
        )
        decoder = Decoder(weights, NoExperts(), capacity, held=run)

        def seconds(tokens: int, start: int) -> float:
            span = Span([0] * tokens, start, pages, logits=0, text=[0] * (start + tokens))
            decoder.advance(Progress([span], run.start), len(run))
            return watch.seconds

        shallow = {n: seconds(n, 0) for n in (*(n for n in STEP_TOKENS if n < full), full)}
        mixers = self._spec.mixers[run.start : run.stop]
        # A recurrent layer costs the same at any depth, and cannot go back to one.
        grows = any(mixer.operations(depth) > mixer.operations(0) for mixer in mixers)
        deep = {n: seconds(n, depth) if grows else shallow[n] for n in (1, full)}
        return Layers(count, mixers, shallow, depth, deep)


@contextmanager
def blank(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """The same shapes and formats, all in one file of zeros that takes no room."""
    with NamedTemporaryFile() as zeros:
        path = Path(zeros.name)
        zeros.truncate(max(stamp.size for stamp in checkpoint.stamps))

        def moved(tensor: StoredTensor) -> StoredTensor:
            own = tensor.scales
            scales = own and replace(own, values=own.values and moved(own.values))
            factor = tensor.factor and replace(moved(tensor.factor), conversion=None)
            return replace(tensor, path=path, offset=0, scales=scales, factor=factor)

        tensors = {name: moved(tensor) for name, tensor in checkpoint.tensors.items()}
        yield replace(
            checkpoint, files=(path,), tensors=tensors, table=tuple(map(moved, checkpoint.table))
        )
