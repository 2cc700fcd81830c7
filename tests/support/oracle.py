"""The measure of right: how far the top five logprobs lie from those of transformers."""

import itertools
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

MEDIAN_LIMIT = 0.02
P95_LIMIT = 0.2
INT8_LIMITS = 0.06, 0.5  # quantized weights meet activations that are rounded to 8 bits


def random_tokens(count: int, vocab_size: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(0, vocab_size, count).tolist()


def logprobs(model, tokens) -> np.ndarray:
    """[tokens, vocabulary], from a transformers model."""
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()


class _Stored(Exception):
    pass


def last_logprobs(model, tokens, count: int, last_store: str, calls: int) -> np.ndarray:
    """Those of the last `count` tokens, for a context whose scores would not fit in memory.

    The last layer must be attention. A chunk of the context then ends once that layer has filled
    its cache, which is at every `calls`th call of the cache's method `last_store`.
    """
    cache = transformers.DynamicCache(config=model.config)
    store, called = getattr(cache, last_store), itertools.count(1)

    def store_and_stop(*args, **options):
        stored = store(*args, **options)
        if next(called) % calls == 0:
            raise _Stored
        return stored

    with torch.inference_mode():
        with mock.patch.object(cache, last_store, store_and_stop):
            for chunk in torch.tensor([tokens[:-count]]).split(1024, dim=1):
                with pytest.raises(_Stored):
                    model(chunk, cache=cache)
        logits = model(torch.tensor([tokens[-count:]]), cache=cache).logits[0]
    return logits.log_softmax(-1).numpy()


def real_logprobs(folder: Path, count: int, page="exceptions") -> tuple[list[int], np.ndarray]:
    """The first tokens of a page of Python's manual, and a trained model's logprobs for them."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokens = tokenizer.encode(topics[page])[:count]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return tokens, logprobs(model, tokens)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits).log_softmax(-1).numpy()


def top5_errors(expected: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """[rows, 5] in nats, at the five tokens that `expected` favours."""
    assert logits.shape == expected.shape
    best = np.argpartition(expected, -5, axis=1)[:, -5:]
    actual = log_softmax(logits)
    return np.abs(np.take_along_axis(actual - expected, best, axis=1))


def assert_right(expected, logits, median: float = MEDIAN_LIMIT, p95: float = P95_LIMIT) -> None:
    found = np.percentile(top5_errors(expected, logits), [50, 95])
    assert found[0] <= median and found[1] <= p95, f"median and 95th percentile errors: {found}"
