"""Mixed requests and disconnects against a server with a small pool and a small cache.

The model is a random MLA one. With --deterministic, a seeded request must give the same tokens
every time, however it was batched, cached or preempted. Exits non-zero if one does not, if a page
is still held at the end, or if memory grows by over 3% in the second half.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx

from benchmarks.launch import serve
from benchmarks.system import descendants
from tests.cluster.scripted import eventually
from tests.e2e.server import Service
from tests.support.models import Models
from tests.support.oracle import random_tokens

CLIENTS = 12
GROWTH = 0.03
FLAGS = "--deterministic", "--speculate", "ngram"
SIZES = "--cache-size", "60MB", "--kv-tokens", 6144, "--max-context", 4096
COUNTERS = ("num_preemptions", "external_prefix_cache_hits", "cache_evicted_blocks", "cache_errors")


class Traffic:
    def __init__(self, server: Service, seconds: float) -> None:
        self.outcomes: Counter[str] = Counter()
        self._server, self._end = server, time.monotonic() + seconds
        self._replies: dict[tuple[int, int, int], list[str]] = {}

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < self._end:
            self.outcomes[self._request(rng)] += 1
            time.sleep(rng.expovariate(1))

    def _request(self, rng: random.Random) -> str:
        case = rng.randrange(12), rng.choice([5, 64, 700, 1500, 3000]), rng.choice([1, 20, 200])
        document, length, new = case
        prompt = random_tokens(length, 256, document)
        kind = rng.choice(["whole", "streamed", "left in prefill", "left in decode", "too long"])
        if kind == "left in prefill":
            body = {"prompt": random_tokens(length, 256, rng.getrandbits(32)), "max_tokens": new}
            with suppress(httpx.TimeoutException):
                self._server.http.post("/v1/completions", json=body, timeout=rng.random() / 2)
            return kind
        if kind == "too long":
            answer = self._server.http.post("/v1/completions", json={"prompt": [5] * 5000})
            return kind if answer.status_code == 400 else "WRONG"
        options = {"temperature": 1, "seed": 1, "logprobs": 0}
        if kind == "whole":
            choices = self._server.complete(prompt, new, **options).choices
        else:
            with self._server.complete(prompt, new, stream=True, **options) as stream:
                chunks = (c for chunk in stream for c in chunk.choices if c.logprobs)
                choices = list(islice(chunks, rng.randint(1, new) if "left" in kind else None))
        tokens = [token for choice in choices for token in choice.logprobs.tokens]
        known = (
            self._replies.get(case) if "left" in kind else self._replies.setdefault(case, tokens)
        )
        return kind if not known or known[: len(tokens)] == tokens else "WRONG"


def soak(server: Service, seconds: float) -> bool:
    traffic, memory = Traffic(server, seconds), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(traffic.client, seed) for seed in range(CLIENTS)]
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(sum(p.memory_full_info().pss for p in descendants()))
            print(
                f"{memory[-1] / 1e6:,.0f} MB after {traffic.outcomes.total()} requests", flush=True
            )
    for client in clients:
        client.result()
    eventually(lambda: server.metric("num_requests_running") == 0)
    held = server.metric("kv_cache_usage_perc") + server.metric("num_requests_waiting")
    print(dict(traffic.outcomes), {name: server.metric(f"{name}_total") for name in COUNTERS})
    print(f"share of the pool still held: {held}")
    return not held and not traffic.outcomes["WRONG"] and memory[-1] < (1 + GROWTH) * memory[4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        model = Models(Path(folder)).gguf("v3", type="Q4_K")
        with serve(model, "--cache-dir", f"{folder}/cache", *FLAGS, *SIZES) as server:
            if not soak(server, 60 * minutes):
                sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
