"""Kills workers at random while streams run. Exits non-zero on a lost request or a wrong reply.

The model is a small random one, with --deterministic. Recovery is the time from a kill until every
worker is ready again and a new request has been answered.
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
from pathlib import Path

import httpx
import openai

from tests.e2e.disturbance import reply
from tests.e2e.server import Server
from tests.support.models import Models

STREAMS = 3
FLAGS = "--deterministic", "--attention-workers", 2, "--expert-workers", 2


def stream_until(done: threading.Event, server: Server, expected: object) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    while not done.is_set():
        try:
            outcomes["right" if reply(server) == expected else "wrong"] += 1
        except (openai.OpenAIError, httpx.HTTPError) as error:
            print(error, flush=True)
            outcomes["lost"] += 1
    return outcomes


def strike(server: Server, kills: int) -> dict[str, list[float]]:
    rng, seconds = random.Random(0), defaultdict(list)
    victims = [name for name in server.workers() if name != "router"]
    for name in rng.choices(victims, k=kills):
        time.sleep(rng.random())
        started = time.perf_counter()
        server.recover_from(server.kill(name))
        server.complete([5])
        seconds[name.partition("-")[0]].append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, done = parser.parse_args().kills, threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        model = Models(Path(folder)).gguf("v3", type="Q4_K")
        with Server(model, Path(folder), *FLAGS) as server, ThreadPoolExecutor(STREAMS) as pool:
            expected = reply(server.ready())
            streams = [pool.submit(stream_until, done, server, expected) for _ in range(STREAMS)]
            try:
                recoveries = strike(server, kills)
            finally:
                done.set()
            outcomes = sum((stream.result() for stream in streams), Counter())
            resumed = server.metric("resumed_requests_total")
    for role, seconds in recoveries.items():
        middle, longest = statistics.median(seconds), max(seconds)
        print(f"{role}: {len(seconds)} kills, median {middle:.1f} s, longest {longest:.1f} s")
    print(f"{dict(outcomes)}; {resumed:.0f} moved to another attention worker")
    if set(outcomes) != {"right"}:
        sys.exit("Requests were lost or wrong.")


if __name__ == "__main__":
    main()
