"""How many turns of 8 conversations land on the one of 2 workers that holds their prefix.

The model is a small random one. The conversations share a system prompt and run at once. There is
no disk cache, so a turn finds all of its last prompt cached only on the worker that computed it.
"""

import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

from moeray.kernels.ops import PAGE_TOKENS
from tests.e2e.server import Server
from tests.support.models import Models
from tests.support.oracle import random_tokens

CONVERSATIONS, TURNS = 8, 10
SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS = 512, 150, 16

Key = Callable[[int], str]  # from a conversation's number


def converse(server: Server, key: Key, seed: int, number: int) -> int:
    rng = random.Random(seed + number)
    prompt, hits, last = random_tokens(SYSTEM_TOKENS, 256, seed), 0, None
    for _ in range(TURNS):
        time.sleep(rng.random() / 2)
        prompt += rng.choices(range(256), k=TURN_TOKENS)
        reply = server.complete(prompt, REPLY_TOKENS, extra_headers={"x-session-id": key(number)})
        cached = reply.usage.prompt_tokens_details.cached_tokens
        hits += last is not None and cached >= last // PAGE_TOKENS * PAGE_TOKENS
        last = len(prompt)
    return hits


def round_robin(server: Server) -> Key:
    """Binds a key to each worker, then hands them out in turn."""
    keys = cycle(["first", "second"])
    with server.complete([5], 4000, stream=True, extra_headers={"x-session-id": next(keys)}):
        server.complete([5], extra_headers={"x-session-id": next(keys)})
    return lambda _: next(keys)


def main() -> None:
    flags = "--attention-workers", 2, "--cache-size", 0
    with tempfile.TemporaryDirectory() as folder:
        model = Models(Path(folder)).gguf("v3", type="Q4_K")
        with (
            Server(model, Path(folder), *flags) as server,
            ThreadPoolExecutor(CONVERSATIONS) as pool,
        ):
            policies: dict[str, Key] = {
                "round robin": round_robin(server.ready()),
                "by key": str,
                "by prefix": lambda _: "",
            }
            for seed, (name, key) in enumerate(policies.items()):
                before = generated(server)
                hits = sum(
                    pool.map(partial(converse, server, key, 100 * seed), range(CONVERSATIONS))
                )
                turns = [
                    (b - a) / REPLY_TOKENS for a, b in zip(before, generated(server), strict=True)
                ]
                share = hits / CONVERSATIONS / (TURNS - 1)
                print(f"{name}: {share:.0%} of follow-up turns; turns on each worker: {turns}")


def generated(server: Server) -> list[float]:
    lines = server.http.get("/metrics").text.splitlines()
    return [
        float(line.split()[-1]) for line in lines if line.startswith("moeray_generation_tokens_t")
    ]


if __name__ == "__main__":
    main()
