"""What `moeray serve MODEL FLAGS` costs beside the kernels.

Memory is sampled through the load and a 1,024-token prefill. CPU time is that of all the processes
while idle, and the router's while it delivers 256 tokens. The machine should be otherwise idle.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack

from benchmarks.launch import serve
from benchmarks.system import descendants, peak_memory
from moeray.cluster.bench.workloads import TOKEN_IDS
from tests.e2e.server import Service

IDLE_SECONDS = 10
TOKENS = 256


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for a process's CPU clock


def measure_cpu(server: Service) -> None:
    pids = [process.pid for process in descendants()]
    before = sum(map(cpu_seconds, pids))
    time.sleep(IDLE_SECONDS)
    print(f"idle: {(sum(map(cpu_seconds, pids)) - before) / IDLE_SECONDS:.3f} cores")

    router = server.workers()["router"]["pid"]
    for name, stream in ("whole", False), ("streamed", True):
        body = {"prompt": [5], "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
        before = cpu_seconds(router)
        server.http.post("/v1/completions", json=body, timeout=None).raise_for_status()
        print(f"the router, {name}: {(cpu_seconds(router) - before) / TOKENS * 1e3:.2f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as cache, ExitStack() as running:
        with peak_memory():
            server = running.enter_context(serve(args.model, "--cache-dir", cache, *flags))
            server.complete(random.choices(TOKEN_IDS, k=1024))
        time.sleep(3)  # for its blocks to be saved
        measure_cpu(server)


if __name__ == "__main__":
    main()
