"""Start `moeray serve ARGS...`, and measure what it costs beside the kernels.

Memory is the sum of every process's resident size, which counts shared pages more than once. It is
sampled ten times a second through the load and a 1,024-token prefill. CPU time is that of all the
processes while idle, and the router's while it delivers 256 tokens. The machine should be idle.
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

import httpx
import psutil

IDLE_SECONDS = 10
TOKENS = 256


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for a process's CPU clock


def family() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


@contextlib.contextmanager
def peak_memory(label: str) -> Iterator[None]:
    done, sizes = threading.Event(), [0]

    def sample() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(sum(process.memory_info().rss for process in family()))

    threading.Thread(target=sample, daemon=True).start()
    yield
    done.set()
    print(f"peak memory {label}: {max(sizes) / 1e9:.2f} GB")


def wait_for_url(server: subprocess.Popen[str]) -> str:
    assert server.stdout
    for line in server.stdout:
        print(line, end="")
        if line.startswith("Serving"):
            return line.split()[-1].removesuffix("/v1")
    sys.exit(server.wait())


def complete(client: httpx.Client, length: int, new_tokens: int, stream: bool = False) -> None:
    prompt = random.choices(range(100, 300), k=length)
    body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "stream": stream}
    client.post("/v1/completions", json=body).raise_for_status()


def measure(client: httpx.Client) -> None:
    with peak_memory("in a prefill"):
        complete(client, 1024, 1)
    time.sleep(3)  # for its blocks to be saved

    pids = [process.pid for process in family()]
    before = sum(map(cpu_seconds, pids))
    time.sleep(IDLE_SECONDS)
    print(f"idle: {(sum(map(cpu_seconds, pids)) - before) / IDLE_SECONDS:.3f} cores")

    [router] = [w["pid"] for w in client.get("/cluster").json()["workers"] if w["role"] == "router"]
    for stream in (False, True, False, True):
        before, started = cpu_seconds(router), time.perf_counter()
        complete(client, 4, TOKENS, stream)
        rate = TOKENS / (time.perf_counter() - started)
        cost = (cpu_seconds(router) - before) / TOKENS * 1e6
        print(
            f"{'streamed' if stream else 'whole'}: {rate:.1f} tokens/s, router {cost:.0f} us each"
        )


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "moeray.cluster.cli", "serve", "--cache-dir", cache]
        command += ["--speculate", "off"]  # so that each token is a step
        started = time.perf_counter()
        server = subprocess.Popen(
            [*command, *sys.argv[1:]],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"MOERAY_API_KEY": ""},
        )
        try:
            with peak_memory("while loading"):
                url = wait_for_url(server)
            print(f"start: {time.perf_counter() - started:.1f} s")
            measure(httpx.Client(base_url=url, timeout=None, trust_env=False))
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
