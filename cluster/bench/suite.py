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
from moeray.workers.planning.rates import Rates

HEADING = "Work     Streams    Depth   Tokens/s    Ceiling   Share"


@dataclass(frozen=True)
class Row(Result):
    ceiling: float | None

    def __str__(self) -> str:
        line = f"{self.workload:<8}{self.streams:>8}{self.depth:>9}{self.best:>11.1f}"
        if self.ceiling is None:
            return line
        return f"{line}{self.ceiling:>11.1f}{self.best / self.ceiling:>8.0%}"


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

    def run(self, client: Client, vocab_size: int, rates: Rates | None) -> Iterator[Row]:
        token_ids = TOKEN_IDS if vocab_size >= TOKEN_IDS.stop else range(vocab_size)
        for tokens in self._depths:
            depth = Depth(client, tokens, token_ids)
            for workload in self._workloads:
                result = depth.measure(workload, self._repeats)
                limit = ceiling(rates, workload, result.depth) if rates else None
                yield Row(**asdict(result), ceiling=limit)


def ceiling(rates: Rates, workload: Workload, depth: int) -> float:
    if workload.is_prefill:
        return rates.prefill(depth).tokens_per_second
    return rates.cpu_streams(depth + workload.new_tokens // 2, workload.streams).tokens_per_second
