"""Every workload at every depth, beside its ceiling."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import (
    PREFILL,
    TOKEN_IDS,
    Depth,
    Result,
    Workload,
    decode,
    whole_pages,
)
from moeray.workers.errors import UserError
from moeray.workers.planning.demands import Demands

HEADING = "Work     Streams    Depth   Tokens/s    Ceiling   Share"


@dataclass(frozen=True)
class Row(Result):
    ceiling: float | None

    def __str__(self) -> str:
        line = f"{self.workload:<8}{self.streams:>8}{self.depth:>9}{self.best:>11.1f}"
        if self.ceiling is None:
            return line
        return f"{line}{self.ceiling:>11.1f}{self.best / self.ceiling:>8.0%}"


@dataclass(frozen=True)
class Ceilings:
    """The tokens per second that a CPU's bandwidth and arithmetic allow."""

    needs: Demands
    memory: float
    cpu: float

    def of(self, workload: Workload, depth: int) -> float:
        needs, streams = self.needs, workload.streams
        products = (needs.others.operations + needs.experts.operations) / self.cpu
        if workload.is_prefill:  # of which only the last token goes through the head
            attending = needs.attention_operations(depth + workload.prompt_tokens // 2)
            return 1 / (products + attending / self.cpu)
        depth += workload.new_tokens // 2
        read = (
            needs.others.nbytes + needs.head.nbytes + needs.experts.nbytes * needs.touched(streams)
        )
        attention = max(
            needs.state_bytes(depth) / self.memory, needs.attention_operations(depth) / self.cpu
        )
        return 1 / (max(read / streams / self.memory, products) + attention)


class Suite:
    def __init__(self, depths: Sequence[int], streams: Sequence[int], repeats: int) -> None:
        self._depths, self._repeats = depths, repeats
        self._workloads = [PREFILL, *map(decode, streams)]

    def require_context(self, context: int) -> None:
        depth = whole_pages(max(self._depths))
        needed = depth + max(w.prompt_tokens + w.new_tokens for w in self._workloads)
        if needed > context:
            raise UserError(
                f"At depth {depth} the benchmark needs a context of {needed} tokens, but it is "
                f"{context}. Lower --depths, or raise --max-context."
            )

    def run(self, client: Client, vocab_size: int, ceilings: Ceilings | None) -> Iterator[Row]:
        token_ids = TOKEN_IDS if vocab_size >= TOKEN_IDS.stop else range(vocab_size)
        for tokens in self._depths:
            depth = Depth(client, tokens, token_ids)
            for workload in self._workloads:
                result = depth.measure(workload, self._repeats)
                limit = ceilings.of(workload, result.depth) if ceilings else None
                yield Row(**asdict(result), ceiling=limit)
