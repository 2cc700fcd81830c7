"""Measure a running OpenAI-compatible server over HTTP, in tokens per second.

    prefill   a 1,024-token prompt and one new token
    decode    128 tokens from a 4-token prompt
    streams   48 tokens from each of 8 prompts at once

Prompts are random token ids. A run fails if the server's counts of prompt, new or cached tokens
are not the ones intended. The machine should be otherwise idle, and speculation off.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import PREFILL, Depth, decode
from moeray.workers.errors import UserError

WORKLOADS = {"prefill": PREFILL, "decode": decode(1), "streams": decode(8)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--depths",
        nargs="+",
        type=int,
        default=[0],
        help="cached tokens before each prompt; streams runs only at 0",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs after the warm-up")
    parser.add_argument("--api-key")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.repeats < 1 or min(args.depths) < 0:
        parser.error("--repeats must be at least 1, and --depths at least 0")

    client = Client(args.url, args.api_key)
    print(f"{client.model}\n\n| Workload | Depth | Best | Runs |\n|---|---|---|---|", flush=True)
    results = []
    for tokens in args.depths:
        depth = Depth(client, tokens)
        for name in args.workloads:
            if tokens and WORKLOADS[name].streams > 1:
                continue  # a server with a cache per slot would compute the prefix for each
            result = depth.measure(WORKLOADS[name], args.repeats)
            runs = ", ".join(f"{rate:.1f}" for rate in result.runs)
            print(f"| {name} | {result.depth} | {result.best:.1f} | {runs} |", flush=True)
            results.append(asdict(result))
            if args.json:  # after each, since a later one may fail
                report = {"model": client.model, "results": results}
                args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
