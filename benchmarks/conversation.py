"""Seconds for an agent's conversation, with a restart of the server in the middle.

    python -m benchmarks.conversation moeray="moeray serve MODEL --speculate off" \\
        llama.cpp="llama-server -m MODEL -fa on -np 1 -c 20000"

Each turn sends the whole history and some more random tokens, and reads a reply. Other tokens take
the reply's place in the history, so that every server does the same work.
"""

import argparse
import random
import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.compare import COUNT, SECONDS, Figure, compare, parser_for
from benchmarks.launch import launched
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import TOKEN_IDS

REPLY_TOKENS = 64
OPENING = [5, 6]  # stands for `<think>` and a line break
STRETCHES = "first half", "restart", "next turn", "the rest"


def converse(command: list[str], args: argparse.Namespace) -> Iterator[Figure]:
    history, turns = random.choices(TOKEN_IDS, k=args.tokens), args.turns
    ends = ((args.tokens - REPLY_TOKENS) * turn // turns for turn in range(1, turns + 1))
    prompts = [history[:end] + OPENING * args.thoughts for end in ends]
    first, (next_turn, *rest) = prompts[: turns // 2], prompts[turns // 2 :]
    marks, computed = [], 0
    for stretches in ([first], [[next_turn], rest]):
        with launched(command) as server:
            client = Client(server.url)
            marks.append(time.perf_counter())
            for stretch in stretches:
                computed += sum(len(p) - client.complete(p, REPLY_TOKENS) for p in stretch)
                marks.append(time.perf_counter())
    for name, (began, ended) in zip(STRETCHES, pairwise(marks), strict=True):
        yield name, SECONDS, ended - began
    yield "in all", SECONDS, marks[-1] - marks[0]
    yield "prompt tokens computed", COUNT, computed


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=16_384, help="at the end")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument(
        "--thoughts", action="store_true", help="each prompt opens a thought, which the next lacks"
    )
    compare(converse, parser.parse_args())


if __name__ == "__main__":
    main()
