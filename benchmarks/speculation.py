"""Tokens per second after the first, over HTTP, on file edits and on free prose.

    python -m benchmarks.speculation on="moeray serve MODEL" \\
        off="moeray serve MODEL --speculate off"

Replies are greedy, and the model must be a trained one. The files to edit are functions of Python's
standard library. A server gets no prompt twice, since some draft from earlier requests.
"""

import argparse
import colorsys
import difflib
import inspect
import queue
import sched
import shlex
import string
import textwrap
from collections.abc import Iterator

from benchmarks.chat import chat
from benchmarks.compare import RATE, Figure, compare, parser_for, positive
from benchmarks.launch import launched

EDITS = [
    (queue.Queue.put, "Rename `endtime` to `deadline`."),
    (colorsys.hsv_to_rgb, "Add type hints, and rename `f` to `fraction`."),
    (string.Template.substitute, "Rename `mapping` to `values` and `mo` to `match`."),
    (sched.scheduler.run, "Rename `q` to `events`."),
    (shlex.shlex.get_token, "Remove the debugging prints."),
    (difflib.get_close_matches, "Change the default cutoff to 0.8."),
]
TOPICS = [
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain why the seasons change, for a curious child.",
    "Write an essay on how the printing press changed Europe.",
    "Describe a walk through a market in a city you admire.",
    "What should someone think about before adopting a dog?",
    "Write a letter to a friend about learning to cook.",
]
EDIT = "```python\n{}```\n\n{} Reply with all of the edited code."
WORKLOADS = {
    "file edits": [
        EDIT.format(textwrap.dedent(inspect.getsource(code)), change) for code, change in EDITS
    ],
    "free prose": TOPICS,
}


def measure(command: list[str], args: argparse.Namespace) -> Iterator[Figure]:
    with launched(command) as server:
        chat(server, "Say hello.", 16)
        for name, prompts in WORKLOADS.items():
            replies = [chat(server, prompt, args.tokens) for prompt in prompts[: args.prompts]]
            seconds = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
            yield name, RATE, sum(reply.tokens - 1 for reply in replies) / seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=positive, default=128, help="the most in a reply")
    parser.add_argument("--prompts", type=positive, help="of each kind; by default all six")
    compare(measure, parser.parse_args())


if __name__ == "__main__":
    main()
