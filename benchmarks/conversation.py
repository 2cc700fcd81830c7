"""Time an agent's conversation end to end, with a restart of the server in the middle.

python -m benchmarks.conversation MODEL.gguf --peer "llama-server -fa on -np 1 -c 20000"

Each turn sends the whole history and some more random tokens, and reads a reply. Other tokens take
the reply's place in the history, so that every server does the same work. A peer gets `-m`,
`--host` and `--port`.
"""

import argparse
import random
import shlex
import tempfile
import time
from itertools import pairwise

from benchmarks.launch import launched
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import TOKEN_IDS
from tests.e2e.server import COMMAND

REPLY_TOKENS = 64
OPENING = [5, 6]  # stands for `<think>` and a line break
HEADING = "| Server | First half | Restart | Next turn | The rest | In all | Tokens computed |"


def converse(command: list[str], tokens: int, turns: int, opening: list[int]) -> str:
    history = random.Random(0).choices(TOKEN_IDS, k=tokens)
    ends = ((tokens - REPLY_TOKENS) * turn // turns for turn in range(1, turns + 1))
    prompts = [history[:end] + opening for end in ends]
    first, (next_turn, *rest) = prompts[: turns // 2], prompts[turns // 2 :]
    marks, computed = [], 0
    for stretches in ([first], [[next_turn], rest]):
        with launched(command) as url:
            client = Client(url)
            marks.append(time.perf_counter())
            for stretch in stretches:
                computed += sum(len(p) - client.complete(p, REPLY_TOKENS) for p in stretch)
                marks.append(time.perf_counter())
    seconds = [b - a for a, b in pairwise(marks)] + [marks[-1] - marks[0]]
    return " | ".join(f"{each:.1f}" for each in seconds) + f" | {computed:,}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--peer", type=shlex.split, help="time this command in place of moeray")
    parser.add_argument("--tokens", type=int, default=16_384, help="at the end")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument(
        "--thoughts", action="store_true", help="each prompt opens a thought, which the next lacks"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Random weights soon repeat themselves, which speculation would turn into a false gain.
        ours = [*COMMAND, "serve", args.model, "--cache-dir", folder, "--speculate", "off"]
        command = [*args.peer, "-m", args.model] if args.peer else ours
        row = converse(command, args.tokens, args.turns, OPENING * args.thoughts)
    print(f"{HEADING}\n{'|---' * 7}|\n| {args.peer[0] if args.peer else 'moeray'} | {row} |")


if __name__ == "__main__":
    main()
