"""Tokens per second over HTTP, from any OpenAI-compatible servers.

    python -m benchmarks.serving moeray="moeray serve MODEL --speculate off" \\
        llama.cpp="llama-server -m MODEL -fa on -np 8 -ub 1024"
    python -m benchmarks.serving http://127.0.0.1:8000

    prefill   a 1,024-token prompt and one new token
    decode    128 tokens from a 4-token prompt
    streams   48 tokens from each of 8 prompts at once

In each round every command is started, measured and ended, one at a time. It gets --host and
--port. A rate is the best run of all rounds, and a share is the median of the rounds. The ratio
is the first server's figure over the best of the others'.

Prompts are random token ids. A run fails if the server's counts of prompt, new or cached tokens
are not the ones intended. The machine should be otherwise idle, and speculation off.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

from benchmarks.launch import launched
from benchmarks.turns import in_turns
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import PREFILL, Depth, decode
from moeray.workers.errors import UserError

WORKLOADS = {"prefill": PREFILL, "decode": decode(1), "streams": decode(8)}

Row = tuple[str, int, str]  # the workload, its depth, and the hardship if the figure is a share


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def figures(client: Client, args: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    for tokens in args.depths:
        depth = Depth(client, tokens)
        for name in args.workloads:
            work = WORKLOADS[name]
            if tokens and work.streams > 1:
                continue  # a server with a cache per slot would compute the prefix for each
            warm = depth.measure(work, args.repeats)
            yield (name, tokens, ""), warm.best
            if args.rest:
                time.sleep(args.rest)
                yield (name, tokens, f"after {args.rest} s"), depth.rate(work) / median(warm.runs)
            if args.busy:
                with busy_process():
                    runs = [depth.rate(work) for _ in range(args.repeats)]
                yield (name, tokens, "beside a busy process"), median(runs) / median(warm.runs)


def visit(name: str, server: str, args: argparse.Namespace) -> dict[Row, float]:
    found = {}
    with nullcontext(server) if is_url(server) else launched(shlex.split(server)) as url:
        for row, figure in figures(Client(url, args.api_key), args):
            print(f"{name}, {label(row)}: {figure:.2f}", file=sys.stderr, flush=True)
            found[row] = figure
    return found


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def named(text: str) -> tuple[str, str]:
    name, server = (text, text) if is_url(text) else text.split("=", 1)
    return name, server


def label(row: Row) -> str:
    name, depth, hardship = row
    return " ".join(filter(None, [name, depth and f"at depth {depth:,}", hardship]))


def table(results: dict[str, list[dict[Row, float]]]) -> Iterator[list[str]]:
    heading = ["Work", *results, *["Ratio", "Round by round"] * (len(results) > 1)]
    yield heading
    yield ["---"] * len(heading)
    for row in next(iter(results.values()))[0]:
        servers = [[found[row] for found in rounds] for rounds in results.values()]
        first, *others = overall = [median(each) if row[2] else max(each) for each in servers]
        cells = [label(row), *(f"{each:.0%}" if row[2] else f"{each:.1f}" for each in overall)]
        if others:
            ratios = (ours / max(theirs) for ours, *theirs in zip(*servers, strict=True))
            cells += [f"{first / max(others):.2f}", ", ".join(f"{each:.2f}" for each in ratios)]
        yield cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", type=named, help="NAME=COMMAND, NAME=URL or URL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--depths",
        nargs="+",
        type=int,
        default=[0],
        help="cached tokens before each prompt; streams runs only at 0",
    )
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="runs in a round, after the warm-up")
    parser.add_argument(
        "--rest",
        type=int,
        metavar="SECONDS",
        help="also each workload's first run after such a rest, as a share of its warm rate",
    )
    parser.add_argument(
        "--busy",
        action="store_true",
        help="also each workload beside one process that spins, as a share of its rate alone",
    )
    parser.add_argument("--api-key")
    args = parser.parse_args()
    if min(args.repeats, args.rounds) < 1 or min(args.depths) < 0:
        parser.error("--rounds and --repeats must be at least 1, and --depths at least 0")

    visits = {name: partial(visit, name, server, args) for name, server in args.servers}
    for cells in table(in_turns(visits, args.rounds)):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
