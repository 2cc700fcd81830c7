"""A server's logprobs, beside those of transformers."""

import numpy as np

from tests.support.oracle import MEDIAN_LIMIT, P95_LIMIT, logprobs, random_tokens


def assert_serves_right(server, reference, seed=0):
    """A long prefill, then decode."""
    prompt = random_tokens(700, reference.config.vocab_size, seed)
    found = server.complete(prompt, 24, logprobs=5).choices[0].logprobs
    tokens = prompt + [_id(token) for token in found.tokens]
    expected = logprobs(reference, tokens)[len(prompt) - 1 : -1]
    errors = [
        abs(row[_id(token)] - logprob)
        for row, top in zip(expected, found.top_logprobs, strict=True)
        for token, logprob in top.items()
    ]
    assert len(errors) == 24 * 5
    assert np.median(errors) <= MEDIAN_LIMIT and np.percentile(errors, 95) <= P95_LIMIT


def _id(spelling):
    return int(spelling.removeprefix("token_id:"))
