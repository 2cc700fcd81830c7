"""What is measured, and how: wall time of whole requests, best of several after a warm-up."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from moeray.cluster.bench.client import Client
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.errors import UserError

TOKEN_IDS = range(300, 4000)  # ordinary tokens, even in a small vocabulary


@dataclass(frozen=True)
class Workload:
    """With one new token the prompt's tokens are counted, and otherwise the new ones."""

    name: str
    prompt_tokens: int
    new_tokens: int
    streams: int = 1


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("prefill", prompt_tokens=1024, new_tokens=1),
        Workload("decode", prompt_tokens=4, new_tokens=128),
        Workload("streams", prompt_tokens=4, new_tokens=48, streams=8),
    )
}


@dataclass(frozen=True)
class Result:
    workload: str
    depth: int
    best: float  # tokens per second
    runs: list[float]


def random_tokens(count: int) -> list[int]:
    """Unseeded, because a server's cache may outlive a run."""
    return random.choices(TOKEN_IDS, k=count)


def warm_prefix(client: Client, depth: int) -> list[int]:
    """Have the server cache at least `depth` tokens, in whole pages."""
    prefix = random_tokens(depth + -depth % PAGE_TOKENS)
    if prefix:
        client.complete(prefix, 1)
    return prefix


def measure(client: Client, workload: Workload, repeats: int, prefix: Sequence[int] = ()) -> Result:
    runs = [run(client, workload, prefix) for _ in range(1 + repeats)][1:]
    return Result(workload.name, len(prefix), max(runs), runs)


def run(client: Client, workload: Workload, prefix: Sequence[int]) -> float:
    prompts = [[*prefix, *random_tokens(workload.prompt_tokens)] for _ in range(workload.streams)]
    with ThreadPoolExecutor(workload.streams) as threads:
        started = time.perf_counter()
        cached = list(threads.map(lambda p: client.complete(p, workload.new_tokens), prompts))
        seconds = time.perf_counter() - started
    for count in cached:
        if count not in (len(prefix), len(prefix) + 1):  # one more token may match by chance
            raise UserError(
                f"The server had {count} prompt tokens cached, where {workload.name} needs "
                f"{len(prefix)}. Turn its prefix cache on, with room for the whole prompt."
            )
    if workload.new_tokens == 1:
        return (sum(map(len, prompts)) - sum(cached)) / seconds
    return workload.streams * workload.new_tokens / seconds
