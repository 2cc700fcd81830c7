"""Kills workers at random while streams run. Exits non-zero on a lost request or a wrong reply.

The model is a small random one, with --deterministic. Recovery is the time from a kill until every
worker is ready again and a new request has been answered. A pause is the longest that any stream
went without a token in that time.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import openai

from benchmarks.launch import serve
from tests.e2e.disturbance import reply
from tests.e2e.server import Service
from tests.support.models import Models

STREAMS = 3
FLAGS = "--deterministic", "--speculate", "ngram", "--attention-workers", 2, "--expert-workers", 2


def stream_until(
    done: threading.Event, server: Service, expected: object, times: list[float]
) -> Counter[str]:
    """`times` gets the moment of each token."""
    outcomes: Counter[str] = Counter()
    while not done.is_set():
        try:
            found = reply(server, heard=lambda: times.append(time.perf_counter()))
            outcomes["right" if found == expected else "wrong"] += 1
        except (openai.OpenAIError, httpx.HTTPError) as error:
            print(error, flush=True)
            outcomes["lost"] += 1
    return outcomes


def strike(server: Service, kills: int) -> dict[str, list[tuple[float, float]]]:
    """By role, when each recovery began and ended."""
    rng, spans = random.Random(0), defaultdict(list)
    victims = [name for name in server.workers() if name != "router"]
    for name in rng.choices(victims, k=kills):
        time.sleep(rng.random())
        started = time.perf_counter()
        server.recover_from(server.kill(name))
        server.complete([5])
        spans[name.partition("-")[0]].append((started, time.perf_counter()))
    return spans


def pause(heard: list[list[float]], start: float, end: float) -> float:
    gaps = (gap for times in heard for gap in pairwise(times))
    return max((b - a for a, b in gaps if b > start and a < end), default=end - start)


def spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=9)
    kills, done = parser.parse_args().kills, threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        model = Models(Path(folder)).gguf("v3", type="Q4_K")
        with (
            serve(model, "--cache-dir", f"{folder}/cache", *FLAGS) as server,
            ThreadPoolExecutor(STREAMS) as pool,
        ):
            expected = reply(server)
            heard: list[list[float]] = [[] for _ in range(STREAMS)]
            streams = [pool.submit(stream_until, done, server, expected, times) for times in heard]
            try:
                recoveries = strike(server, kills)
            finally:
                done.set()
            outcomes = sum((stream.result() for stream in streams), Counter())
            resumed = server.metric("resumed_requests_total")
    for role, spans in recoveries.items():
        seconds, pauses = [end - start for start, end in spans], [pause(heard, *s) for s in spans]
        print(f"{role}: {len(spans)} kills; recovery {spread(seconds)}; pause {spread(pauses)}")
    print(f"{dict(outcomes)}; {resumed:.0f} moved to another attention worker")
    if set(outcomes) != {"right"}:
        sys.exit("Requests were lost or wrong.")


if __name__ == "__main__":
    main()
