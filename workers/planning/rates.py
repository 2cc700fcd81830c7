"""How long a step takes on a machine, and what it waits for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import comb

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.mailbox import slot_tokens
from moeray.workers.experts.slices import imbalance
from moeray.workers.planning.costs import AssumedCosts, Costs
from moeray.workers.planning.demands import Demands
from moeray.workers.planning.plan import Plan

# docs/full-size.md has the measurements.
STEP_SECONDS = 5e-4  # the engine's and the router's work
HAND_OVER_SECONDS, BELL_SECONDS = 2e-5, 3e-6  # at a layer's experts; and for each worker
COPYING_SHARE = 0.45  # of the rate of reading
READING_SHARE = 0.6  # of a part's time, from which the memory counts as its limit


@dataclass(frozen=True)
class Hosts:
    """Expert hosts, each with the arithmetic of the attention worker's host."""

    shares: tuple[tuple[int, float], ...]  # each one's count of experts, and its memory's speed
    network: float


@dataclass(frozen=True)
class Speeds:
    """In bytes and operations per second."""

    memory: float
    cpu: float
    gpu_memory: float
    gpu: float
    pcie: float
    hosts: Hosts | None = None


@dataclass(frozen=True)
class Rate:
    seconds: dict[str, float]  # per token, by what is waited for

    @property
    def tokens_per_second(self) -> float:
        return 1 / sum(self.seconds.values())

    @property
    def bound(self) -> str:
        return max(self.seconds, key=lambda cause: self.seconds[cause])


class Rates:
    """Routing is taken to be even, which is the worst case for hot experts."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, speeds: Speeds, costs: Costs | None = None
    ) -> None:
        """Without `costs`, the CPU's follow from its speeds."""
        self._plan, self._speeds, self._spec = plan, speeds, checkpoint.spec
        self._needs = Demands(checkpoint, plan.quantize, plan.capacity.kv_dtype)
        self._assumed = AssumedCosts(self._needs, speeds.memory, speeds.cpu)
        self._costs = costs or self._assumed
        self._workers = len(plan.expert_bytes) if plan.crossing_bytes else 0
        self._imbalance = imbalance(checkpoint, max(self._workers, 1))

    def decode(self, depth: int) -> Rate:
        """One stream, with `depth` tokens before it."""
        return Rate(self.step([(1, depth)]))

    def prefill(self, depth: int) -> Rate:
        """Full steps, with `depth` tokens before them."""
        tokens = min(self._plan.capacity.step_tokens, self._plan.capacity.context)
        return Rate({cause: each / tokens for cause, each in self.step([(tokens, depth)]).items()})

    def step(self, spans: Sequence[tuple[int, int]]) -> dict[str, float]:
        """Seconds by what is waited for. A span is its count of tokens, and its depth."""
        tokens, routing = sum(count for count, _ in spans), self._spec.routing
        seconds = self._on_gpu(spans) if self._plan.cards else self._on_cpu(spans)
        way = self._at_workers(tokens)
        if self._plan.cards and not self._speeds.hosts:
            way = min(way, self._streamed(tokens), key=lambda way: sum(way.values()))
        if routing.deferred and tokens == len(spans) and (self._plan.cards or self._speeds.hosts):
            cause = max(way, key=way.__getitem__)
            way[cause] -= min(way[cause] * routing.deferred / routing.active, sum(seconds.values()))
        total: Counter[str] = Counter()
        for part in (seconds, way, {"the engine": STEP_SECONDS}):
            total.update(part)
        return dict(total)

    def _on_cpu(self, spans: Sequence[tuple[int, int]]) -> dict[str, float]:
        needs, tokens = self._needs, sum(count for count, _ in spans)
        dense = self._costs.dense(tokens) + self._assumed.products(needs.head, len(spans))
        reading = (needs.others.nbytes + needs.head.nbytes) / self._speeds.memory
        attention = sum(self._costs.attention(*span) for span in spans)
        return {_cause(dense, reading): dense, "attention": attention}

    def _on_gpu(self, spans: Sequence[tuple[int, int]]) -> dict[str, float]:
        needs, speeds, tokens = self._needs, self._speeds, sum(count for count, _ in spans)
        resident = self._plan.resident_expert_bytes * needs.touched(tokens)
        reading = (needs.others.nbytes + needs.head.nbytes + resident) / speeds.gpu_memory
        products = tokens * needs.others.operations / speeds.gpu
        dense, cause = max((reading, "GPU bandwidth"), (products, "GPU arithmetic"))
        attention = sum(
            max(
                needs.state_bytes(depth) / speeds.gpu_memory,
                needs.step_attention(n, depth) / speeds.gpu,
            )
            for n, depth in spans
        )
        return {cause: dense, "attention": attention}

    def _at_workers(self, tokens: int) -> dict[str, float]:
        needs, speeds, cold = self._needs, self._speeds, self._cold_share()
        read = cold * needs.experts.nbytes * needs.touched(tokens)
        if hosts := speeds.hosts:  # the one that takes longest sets the pace
            share, memory = max(
                ((count / self._spec.routing.experts, own) for count, own in hosts.shares),
                key=lambda host: host[0] * replace(self._assumed, memory=host[1]).experts(tokens),
            )
            seconds = cold * share * replace(self._assumed, memory=memory).experts(tokens)
            return {
                _cause(seconds, share * read / memory): seconds,
                "the network": self._network(tokens, hosts),
            }
        seconds = cold * self._costs.experts(tokens)
        uneven = 1 + (self._imbalance - 1) / tokens**0.5
        return {_cause(seconds, read / speeds.memory): seconds * uneven} | self._crossing(tokens)

    def _crossing(self, tokens: int) -> dict[str, float]:
        """The tokens are copied to each worker's node, and each worker's sums are added up."""
        spec, workers = self._spec, self._workers
        layers = len(self._plan.host_layers(spec)) * bool(workers)
        copying = 2 * (workers + 1) * tokens * 4 * spec.hidden / self._speeds.memory
        seconds = HAND_OVER_SECONDS + workers * BELL_SECONDS + copying / COPYING_SHARE
        return {"hand-overs" if tokens <= slot_tokens(spec) else "object refs": layers * seconds}

    def _streamed(self, tokens: int) -> dict[str, float]:
        experts, speeds = self._needs.experts, self._speeds
        passes = 2 if self._spec.routing.deferred else 1
        seconds, cause = max(
            (passes * experts.nbytes * self._cold_share() / speeds.pcie, "PCIe"),
            (tokens * experts.operations / speeds.gpu, "experts on the GPU"),
        )
        return {cause: seconds}

    def _cold_share(self) -> float:
        return 1 - self._plan.resident_expert_bytes / max(self._needs.experts.nbytes, 1)

    def _network(self, tokens: int, hosts: Hosts) -> float:
        """A token goes in float32 to each host that has one of its experts, and comes back."""
        spec = self._spec
        experts, active = spec.routing.experts, spec.routing.active
        asked = sum(1 - comb(experts - n, active) / comb(experts, active) for n, _ in hosts.shares)
        layers = len(self._plan.host_layers(spec))
        return tokens * layers * asked * 2 * 4 * spec.hidden / hosts.network


def _cause(seconds: float, reading: float) -> str:
    return "RAM bandwidth" if reading >= READING_SHARE * seconds else "CPU arithmetic"
