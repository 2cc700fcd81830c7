"""Tokens per second over HTTP, from any OpenAI-compatible servers.

    python -m benchmarks.serving moeray="moeray serve MODEL --speculate off" \\
        llama.cpp="llama-server -m MODEL -fa on -np 8 -ub 1024"
    python -m benchmarks.serving http://127.0.0.1:8000    # one that is running already

    prefill   a 1,024-token prompt and one new token
    decode    128 tokens from a 4-token prompt
    streams   48 tokens from each of 8 prompts at once

Prompts are random token ids. A run fails if the server's counts of prompt, new or cached tokens
are not the ones intended. The machine should be otherwise idle, and speculation off.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks.compare import RATE, SHARE, Figure, compare, is_url, parser_for, positive
from benchmarks.launch import launched
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import PREFILL, Depth, decode

WORKLOADS = {"prefill": PREFILL, "decode": decode(1), "streams": decode(8)}


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def figures(client: Client, args: argparse.Namespace) -> Iterator[Figure]:
    for tokens in args.depths:
        depth = Depth(client, tokens)
        for name in args.workloads:
            work, label = WORKLOADS[name], f"{name} at depth {tokens:,}" if tokens else name
            if tokens and work.streams > 1:
                continue  # a server with a cache per slot would compute the prefix for each
            warm = depth.measure(work, args.repeats)
            yield label, RATE, warm.best
            if args.rest:
                time.sleep(args.rest)
                yield f"{label} after {args.rest} s", SHARE, depth.rate(work) / median(warm.runs)
            if args.busy:
                with busy_process():
                    runs = [depth.rate(work) for _ in range(args.repeats)]
                yield f"{label} beside a busy process", SHARE, median(runs) / median(warm.runs)


def measure(command: list[str], args: argparse.Namespace) -> Iterator[Figure]:
    if is_url(command[0]):
        yield from figures(Client(command[0], args.api_key), args)
    else:
        with launched(command) as server:
            yield from figures(Client(server.url), args)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--depths",
        nargs="+",
        type=int,
        default=[0],
        help="cached tokens before each prompt; streams runs only at 0",
    )
    parser.add_argument("--repeats", type=positive, default=3, help="in a round, after a warm-up")
    parser.add_argument(
        "--rest",
        type=positive,
        metavar="SECONDS",
        help="also each workload's first run after such a rest, as a share of its warm rate",
    )
    parser.add_argument(
        "--busy",
        action="store_true",
        help="also each workload beside one process that spins, as a share of its rate alone",
    )
    parser.add_argument("--api-key", help="of a server that is running already")
    compare(measure, parser.parse_args())


if __name__ == "__main__":
    main()
