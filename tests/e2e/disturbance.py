"""A stream that something happens to."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

PROMPT = [7, 8, 9]
TOKENS = 300
SAMPLED = {"temperature": 1, "seed": 5, "logprobs": 0}


def reply(server, tokens=TOKENS, midway=lambda: None, heard=lambda: None):
    """Each token of a seeded stream, with its logprob. `midway` is called after the first."""
    found = []
    for chunk in server.complete(PROMPT, tokens, stream=True, **SAMPLED):
        for choice in chunk.choices:
            if choice.logprobs and choice.logprobs.tokens:
                if not found:
                    midway()
                heard()
                found += zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
    return found


@contextmanager
def under_load(server, expected):
    """Streams run back to back meanwhile, and each must equal the start of `expected`."""
    done = threading.Event()

    def ask():
        replies = [reply(server, 40)]
        while not done.wait(0.5):
            replies.append(reply(server, 40))
        return replies

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            done.set()
    assert all(found == expected[:40] for found in asking.result())
