"""How long a step takes on a machine, and what it waits for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import comb

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.mailbox import RELAY_TOKENS, slot_tokens
from moeray.workers.experts.slices import imbalance
from moeray.workers.planning.cards import kept_bytes
from moeray.workers.planning.costs import AssumedCosts, Costs
from moeray.workers.planning.demands import Demands
from moeray.workers.planning.division import CardCosts, ExpertCosts, divide, even_work
from moeray.workers.planning.paging import disk_seconds
from moeray.workers.planning.plan import Plan

# docs/full-size.md says where they come from.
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
        self._disk_seconds = disk_seconds(checkpoint, plan)
        self._imbalance = imbalance(checkpoint, max(self._workers, 1))

    def decode(self, depth: int) -> Rate:
        """One stream, with `depth` tokens before it."""
        return Rate(self.step([(1, depth)]))

    def prefill(self, depth: int, tokens: int | None = None) -> Rate:
        """The longest steps, or a prompt of that many `tokens`, with `depth` tokens before them."""
        capacity = self._plan.capacity
        most = min(max(capacity.step_at(depth), capacity.long_step_tokens), capacity.context)
        count = min(most, tokens or most)
        return Rate({cause: each / count for cause, each in self.step([(count, depth)]).items()})

    def step(self, spans: Sequence[tuple[int, int]]) -> dict[str, float]:
        """Seconds by what is waited for. A span is its count of tokens, and its depth."""
        plan, total = self._plan, Counter[str]()
        on_cpu = plan.cpu_layers / self._spec.main_layers if plan.cards else 1
        for share, on_gpu in ((on_cpu, False), (1 - on_cpu, True)):
            for part in self._layers(spans, on_gpu) if share else ():
                total.update({cause: share * seconds for cause, seconds in part.items()})
        return dict(total) | {"the engine": STEP_SECONDS}

    def _layers(self, spans: Sequence[tuple[int, int]], on_gpu: bool) -> list[dict[str, float]]:
        """As if all were on that device."""
        tokens, routing = sum(count for count, _ in spans), self._spec.routing
        parts = [*map(self._on_gpu, self._chunks(spans))] if on_gpu else [self._on_cpu(spans)]
        way = (on_gpu and self._streamed(tokens)) or self._at_workers(tokens)
        if (reading := self._disk_seconds * self._needs.touched(tokens)) > sum(way.values()):
            way = {"the disk": reading}  # the experts in RAM are computed meanwhile
        if routing.deferred and tokens == len(spans) and (on_gpu or self._speeds.hosts):
            cause = max(way, key=way.__getitem__)
            way[cause] -= min(
                way[cause] * routing.deferred / routing.active, sum(parts[0].values())
            )
        if (
            tokens > self._plan.capacity.step_tokens
            and on_gpu
            and self._plan.cards[0].keeps_on_host
        ):
            kept = 2 * tokens * kept_bytes(self._spec) * len(self._spec.expert_layers)
            parts.append({"PCIe": kept / self._speeds.pcie})
        return [*parts, way]

    def _chunks(self, spans: Sequence[tuple[int, int]]) -> list[Sequence[tuple[int, int]]]:
        """What is in the card's buffers at one time."""
        (tokens, depth), most = spans[0], self._plan.capacity.step_tokens
        if tokens <= most:
            return [spans]
        count = -(-tokens // most)
        return [[(tokens // count, depth + tokens * at // count)] for at in range(count)]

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
        """Nothing, if the expert workers would take it all."""
        spec, needs, speeds, cards = self._spec, self._needs, self._speeds, self._plan.cards
        routing, layers, cold = spec.routing, len(spec.expert_layers), self._cold_share()
        if speeds.hosts or tokens <= GRAPH_TOKENS or not layers:
            return {}
        size, pairs = needs.experts.nbytes // (layers * routing.experts), layers * routing.active
        row = 4 * spec.hidden / speeds.pcie
        reading = self._costs.experts(1) / (pairs * size)
        computing = self._costs.experts(RELAY_TOKENS) / RELAY_TOKENS / pairs
        card = CardCosts(1 / speeds.pcie, needs.experts.operations / pairs / speeds.gpu, 1.5 * row)
        costs = ExpertCosts(
            byte=reading,
            pair=max(
                0, computing - reading * size * routing.experts / RELAY_TOKENS / routing.active
            ),
            token=2 * row * max(self._workers, 1),
            staged_byte=2 / (COPYING_SHARE * speeds.memory),
            cards=(card,) * len(cards),
        )
        calls = 2 if routing.deferred else 1
        held = round((1 - cold) * routing.experts)
        work = even_work(tokens, routing.active / calls, routing.experts, held, size)
        capacity = self._plan.capacity
        spare = capacity.step_tokens + max(0, capacity.long_step_tokens - tokens)
        if self._disk_seconds:
            spare = min(spare, RELAY_TOKENS)
        division = divide(replace(work, most_relayed=spare), costs)
        if cold and not division.streams:
            return {}
        streamed = size * max(map(len, division.cards))
        copied = costs.staged_byte * size * sum(map(len, division.cards))
        causes = {
            "PCIe": streamed * card.byte,
            "experts on the GPU": tokens * routing.active / calls * card.pair / len(cards),
            "RAM bandwidth": copied,
        }
        return {max(causes, key=causes.__getitem__): calls * layers * division.seconds}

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
