"""An agent's conversation beside a second stream, through 8 expert workers and through 3 hosts.

It wants make_model.py's v3-narrow, and root for the hosts' network namespaces. Each conversation is
held alone too, and under --deterministic its replies must be the same.
"""

import argparse
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np

from moeray.kernels.isa import INVARIANT_ISAS
from tests.e2e.network import Network
from tests.e2e.server import NAME, Server, Service
from tests.e2e.test_hosts import Deployed

SYSTEM_TOKENS, RESULT_TOKENS, REPLY_TOKENS, TURNS = 3000, 500, 32, 4


def converse(server: Service, salt: str) -> list[int]:
    rng, repeated, began = np.random.default_rng(0), 0, time.monotonic()
    tokens, known = rng.integers(300, 4000, SYSTEM_TOKENS).tolist(), 0
    extra = {"ignore_eos": True, "return_tokens_as_token_ids": True, "cache_salt": salt}
    for _ in range(TURNS):
        reply = server.client.completions.create(
            model=NAME,
            prompt=tokens,
            max_tokens=REPLY_TOKENS,
            seed=1,
            logprobs=0,
            extra_body=extra,
        )
        repeated = max(repeated, known - reply.usage.prompt_tokens_details.cached_tokens)
        tokens += [int(token.partition(":")[2]) for token in reply.choices[0].logprobs.tokens]
        known = len(tokens)
        tokens += rng.integers(300, 4000, RESULT_TOKENS).tolist()
    print(f"  {salt}: {time.monotonic() - began:.0f} s; a turn repeated at most {repeated} tokens")
    return tokens


def measure(server: Service) -> None:
    alone, done = converse(server, "alone"), threading.Event()

    def stream() -> list[float]:
        with server.complete([5], 30_000, stream=True, logprobs=0) as chunks:
            return [time.monotonic() for _ in iter(lambda: done.is_set() or next(chunks), True)]

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        try:
            beside = converse(server, "beside a stream")
        finally:
            done.set()
    times = streaming.result()
    rate, wait = len(times) / (times[-1] - times[0]), max(b - a for a, b in pairwise(times))
    print(f"  the stream: {rate:.1f} tokens/s, longest wait {wait:.1f} s")
    voided = server.metric("voided_steps_total")
    print(f"  the same replies: {alone == beside}; void steps: {voided:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model.absolute()
    print("8 expert workers", flush=True)
    flags = "--expert-workers", 8, "--deterministic", "--max-context", "32k"
    with tempfile.TemporaryDirectory() as folder, Server(model, Path(folder), *flags) as server:
        measure(server.ready())
    print("3 hosts", flush=True)
    with Network(["a", "b"]) as network, network.entered():
        own = {"shares_cores": True, "isa": INVARIANT_ISAS[0]}
        cluster, hosts = Deployed(network, model), dict.fromkeys(["a", "b", "head"], own)
        cluster.deploy(
            "serve-hosts.yaml", hosts, deterministic=True, expert_replicas=1, max_context="32k"
        )
        cluster.settle(a=86, b=85, head=85)
        measure(cluster)


if __name__ == "__main__":
    main()
