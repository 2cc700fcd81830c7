"""How long a stream waits, and how soon the status routes answer, beside another user's prefill."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from benchmarks.launch import serve
from benchmarks.turns import timed
from tests.e2e.server import Service

ROUTES = ("/health", "/metrics", "/v1/models")


def measure(server: Service, tokens: int) -> None:
    def prefill(seed: int) -> float:
        prompt = np.random.default_rng(seed).integers(0, 256, tokens).tolist()
        return tokens / timed(server.complete, prompt)

    def poll() -> float:
        slowest = 0.0
        while not prefilling.done():
            for route in ROUTES:
                answer = server.http.get(route).raise_for_status()
                slowest = max(slowest, answer.elapsed.total_seconds())
            time.sleep(1)
        return slowest

    alone = prefill(0)
    # With logprobs, every token is an event, even one that adds no text.
    with ThreadPoolExecutor() as pool, server.complete([5], tokens, stream=True, logprobs=0) as own:
        next(own)
        arrivals = [time.perf_counter()]
        prefilling = pool.submit(prefill, 1)
        polling = pool.submit(poll)
        while not prefilling.done():
            next(own)
            arrivals.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    print(f"prefill: {alone:.0f} tokens/s alone, {prefilling.result():.0f} beside a stream")
    print(f"the stream's waits: median {np.median(gaps):.2f} s, longest {max(gaps):.2f} s")
    print(f"slowest answer of {', '.join(ROUTES)}: {polling.result():.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4096, help="in the prompt")
    args, flags = parser.parse_known_args()  # the latter go to `moeray serve`
    with serve(args.model, "--cache-size", 0, *flags) as server:
        measure(server, args.tokens)


if __name__ == "__main__":
    main()
