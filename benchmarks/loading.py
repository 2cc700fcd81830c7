"""Seconds from a server's command to its first token, with the model on disk or in the page cache.

python -m benchmarks.loading MODEL.gguf --peer "llama-server -rtr -c 8192"

The peer gets `-m`, `--host` and `--port`. A tiny random model shows how much of our time is the
start of Ray and Python, which does not grow with the model.
"""

import argparse
import shlex
import tempfile
import time
from pathlib import Path

from benchmarks.cache import drop_from_page_cache
from benchmarks.launch import launched
from tests.e2e.server import COMMAND
from tests.support.models import Models

READ_BYTES = 16 << 20


def first_token(command: list[str]) -> float:
    started = time.perf_counter()
    with launched(command):
        return time.perf_counter() - started


def read(path: Path) -> float:
    started, buffer = time.perf_counter(), bytearray(READ_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=shlex.split, help="a llama.cpp server's command")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = [*COMMAND, "serve", "--cache-dir", folder]
        tiny = Models(Path(folder)).gguf("v3", type="Q4_K")
        print(f"moeray, tiny model: {first_token([*ours, str(tiny)]):.1f} s", flush=True)
        drop_from_page_cache([args.model])
        print(f"a plain read, cold: {read(args.model):.1f} s", flush=True)
        ours.append(str(args.model))
        drop_from_page_cache([args.model])  # a first start hashes the weights too
        print(f"moeray, first start, cold: {first_token(ours):.1f} s", flush=True)
        runs = {"moeray": ours}
        if args.peer:
            runs["peer"] = [*args.peer, "-m", str(args.model)]
        for name, command in runs.items():
            drop_from_page_cache([args.model])
            print(f"{name}, cold: {first_token(command):.1f} s", flush=True)
            read(args.model)
            print(f"{name}, cached: {first_token(command):.1f} s", flush=True)


if __name__ == "__main__":
    main()
