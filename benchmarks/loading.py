"""Seconds from a server's command to its first token.

    python -m benchmarks.loading --file MODEL moeray="moeray serve MODEL" \\
        ik="llama-server -m MODEL -rtr -c 8192"

Each starts once with the file on the disk, and once with it in the page cache.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.compare import SECONDS, Figure, compare, parser_for
from benchmarks.launch import launched
from benchmarks.system import drop_from_page_cache, read


def measure(command: list[str], args: argparse.Namespace) -> Iterator[Figure]:
    for label, prepare in ("from the disk", drop_from_page_cache), ("from the page cache", read):
        prepare(args.file)
        began = time.perf_counter()
        with launched(command):
            yield label, SECONDS, time.perf_counter() - began


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--file", type=Path, action="append", required=True, help="the model's")
    compare(measure, parser.parse_args())


if __name__ == "__main__":
    main()
