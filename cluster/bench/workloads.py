"""What is measured, and how: wall time of whole requests, best of several after a warm-up."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from moeray.cluster.bench.client import Client
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.errors import UserError

TOKEN_IDS = range(300, 4000)  # ordinary tokens in any real vocabulary
REPEATED_TOKENS = 8  # by a server that keeps its recurrent state a little before a prompt's end


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_tokens: int
    new_tokens: int
    streams: int = 1

    @property
    def is_prefill(self) -> bool:
        """Whether the prompt's tokens are counted, and not the new ones."""
        return self.new_tokens == 1


PREFILL = Workload("prefill", prompt_tokens=1024, new_tokens=1)


def decode(streams: int) -> Workload:
    return Workload("decode", 4, new_tokens=128 if streams == 1 else 48, streams=streams)


def whole_pages(depth: int) -> int:
    return depth + -depth % PAGE_TOKENS


@dataclass(frozen=True)
class Result:
    workload: str
    streams: int
    depth: int
    best: float  # tokens per second, of all streams together
    runs: list[float]


class Depth:
    """A prefix of at least `depth` tokens, which the server computes once and then has cached."""

    def __init__(self, client: Client, depth: int, token_ids: Sequence[int] = TOKEN_IDS) -> None:
        self._client, self._token_ids = client, token_ids
        self._prefix = self._random_tokens(whole_pages(depth))
        if self._prefix:
            client.complete(self._prefix, 1, same_slot=True)

    def measure(self, workload: Workload, repeats: int) -> Result:
        runs = [self.rate(workload) for _ in range(1 + repeats)][1:]
        return Result(workload.name, workload.streams, len(self._prefix), max(runs), runs)

    def _random_tokens(self, count: int) -> list[int]:
        """Unseeded, because a server's cache may outlive a run."""
        return random.choices(self._token_ids, k=count)

    def rate(self, workload: Workload) -> float:
        depth, streams = len(self._prefix), workload.streams
        prompts = [
            self._prefix + self._random_tokens(workload.prompt_tokens) for _ in range(streams)
        ]
        ask = partial(self._client.complete, new_tokens=workload.new_tokens, same_slot=depth > 0)
        with ThreadPoolExecutor(streams) as threads:
            started = time.perf_counter()
            cached = list(threads.map(ask, prompts))
            seconds = time.perf_counter() - started
        for count in cached:
            if not depth - REPEATED_TOKENS <= count <= depth + 1:  # one may match by chance
                raise UserError(
                    f"The server had {count} prompt tokens cached, where {workload.name} needs "
                    f"{depth}. Turn its prefix cache on, with room for the whole prompt."
                )
        if workload.is_prefill:
            return (sum(map(len, prompts)) - sum(cached)) / seconds
        return streams * workload.new_tokens / seconds
