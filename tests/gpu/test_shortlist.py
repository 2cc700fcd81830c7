"""Sampling from each row's likeliest tokens gives what the whole row would."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from moeray.kernels.gpu.scratch import Scratch
from moeray.workers.engine.drafts.drafter import likeliest
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import Sampler, logprobs, relative_weights
from moeray.workers.models.shortlist import SHORTLIST_TOKENS, all_finite, read_shortlists

SIZE, V3_SIZE = 3000, 129_280


def listed(ops, rows, temperature=1):
    return read_shortlists(ops, torch.from_numpy(rows).to(ops.device), [temperature] * len(rows))


def fetched(row):
    return "whole" in vars(row)


def peaked(rng, size):
    """As a trained model's: probabilities fall by a power of their rank, with some noise."""
    logits = 25 - rng.uniform(2, 4) * np.log(np.arange(1, size + 1)) + rng.normal(0, 0.5, size)
    return rng.permutation(logits).astype(np.float32)


def any_row(rng):
    """Peaked or flat, with ties or without, and with the shortlist's floor on either side of 0."""
    row = peaked(rng, SIZE) * rng.choice([0.05, 0.3, 0.5, 1]) - rng.choice([0, 10, 30])
    if step := rng.choice([0, 0, 0.25, 2]):
        row = np.round(row / step) * step
    return row.astype(np.float32)


class Mask:
    """A `Guide`."""

    def __init__(self, allowed):
        self.allowed, self.advance = lambda: allowed, lambda token: None


def any_case(rng, row):
    """A request and its guide, which favour the tokens at the top and at the shortlist's edge."""
    ranked = np.argsort(-row)

    def tokens(count):
        ranks = rng.choice([0, SHORTLIST_TOKENS - 4, SIZE // 2], count) + rng.integers(0, 8, count)
        return ranked[ranks].tolist()

    def sometimes(**choices):
        return {name: own[rng.integers(len(own))] for name, own in choices.items() if often()}

    def often():
        return rng.random() < 0.3

    settings = {"temperature": rng.choice([0, 1e-4, 0.6, 1, 1, 2]).item(), "top_p": 0.9}
    settings |= sometimes(
        top_k=[1, 40, SHORTLIST_TOKENS - 1, SHORTLIST_TOKENS, SHORTLIST_TOKENS + 1],
        top_p=[0, 0.5, 0.99, 1, 1],
        min_p=[1e-13, 1e-3, 0.05, 1],
        repetition_penalty=[0.3, 1.3, 5],
        presence_penalty=[-3, 2],
        frequency_penalty=[-0.2, 1],
        min_tokens=[10**6],
        logit_bias=[list(zip(tokens(4), rng.choice([-np.inf, -2, 1, 20], 4), strict=True))],
    )
    stops, generated = tokens(3), tokens(9) + rng.integers(0, SIZE, rng.choice([0, 900])).tolist()
    sampling = Sampling(int(rng.integers(1 << 30)), **settings)
    masks = [np.sort(stops), *(np.flatnonzero(rng.random(SIZE) < p) for p in (0.02, 0.5, 0.99))]
    guide = Mask(masks[rng.integers(4)]) if often() else None
    return Request("", tokens(5), sampling, stop_tokens=stops, generated=generated), guide


def test_the_token_is_the_whole_rows(ops):
    rng, ways = np.random.default_rng(0), Counter()
    for _ in range(500):
        request, guide = any_case(rng, row := any_row(rng))
        short, dense = Sampler(request, guide), Sampler(request, guide)
        [own] = listed(ops, row[None], short.temperature)
        for position in range(2000, 2004):
            own = replace(own)
            assert short.choose(own, position) == dense.choose(row, position), request.sampling
            ways[fetched(own), guide is None] += 1
    assert len(ways) == 4 and min(ways.values()) > 150


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_rounding_never_decides_a_nucleus(ops, temperature):
    """top_p lies within a few bits of where a token enters, and that token is often drawn."""
    rng = np.random.default_rng(1)
    for seed in range(40):
        row = peaked(rng, SIZE)
        row[np.argsort(-row)[:2]] = 26, 25.9
        edge = 1 / relative_weights(row, temperature).sum(dtype=np.float64)
        [own] = listed(ops, row[None], temperature)
        for bits in range(-3, 4):
            sampling = Sampling(seed, temperature, top_p=edge * (1 + bits * 2**-25))
            sampler = Sampler(Request("", [0], sampling))
            assert sampler.choose(replace(own), 1) == sampler.choose(row, 1)


@pytest.mark.parametrize("masked", [False, True])
def test_a_nucleus_shrinks_when_unlisted_tokens_lose_their_weight(ops, masked):
    row = np.concatenate([[0, -0.1], np.linspace(-9, -9.2, SIZE - 2)], dtype=np.float32)
    [own], guide = listed(ops, row[None]), Mask(np.arange(2)) if masked else None
    request = Request(
        "", range(2, SIZE), Sampling(top_p=0.5, repetition_penalty=1 if masked else 3)
    )
    for position in range(SIZE, SIZE + 10):
        found, wanted = (Sampler(request, guide).choose(r, position) for r in (own, row))
        assert found == wanted


def test_logprobs_and_guesses_are_the_whole_rows(ops):
    rng, fetches = np.random.default_rng(2), Counter()
    ops.scratch = Scratch(100_000, ops.device)  # so that a row is summed in pieces
    rows = np.stack([any_row(rng) for _ in range(64)])
    for row, own in zip(rows, listed(ops, rows, 0.3), strict=True):
        assert likeliest(own) == likeliest(row)
        assert likeliest(replace(own), SIZE // 2).token == row[: SIZE // 2].argmax()
        for rank, count in ((0, 0), (7, 20), (2, SHORTLIST_TOKENS), (SIZE - 1, 1)):
            own, token = replace(own), int(np.argsort(-row)[rank])
            (found, top), (wanted, wanted_top) = (logprobs(r, token, count) for r in (own, row))
            assert [id for id, _ in top] == [id for id, _ in wanted_top]
            assert [found, *dict(top).values()] == pytest.approx(
                [wanted, *dict(wanted_top).values()], abs=2e-6
            )
            fetches[rank] += fetched(own)
    assert fetches[0] < 8 and fetches[2] == fetches[SIZE - 1] == len(rows)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_logit_shows(ops, bad):
    rows = np.stack([peaked(np.random.default_rng(3), SIZE)] * 2)
    rows[1, rows[1].argmin()] = bad
    found = listed(ops, rows)
    assert all_finite(found[:1]) and not all_finite(found)
    assert likeliest(found[1]) == likeliest(rows[1])


@pytest.mark.parametrize(
    ("settings", "most_rows"),
    [
        ({"temperature": 0, "logprobs": 20}, 0),
        ({"top_k": 40}, 0),
        ({"min_p": 0.05}, 0),
        ({"temperature": 0.6, "top_p": 0.95}, 1),
        ({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}, 0),
    ],
    ids=str,
)
def test_few_bytes_come_back(ops, settings, most_rows, monkeypatch):
    rng, sizes = np.random.default_rng(4), []
    monkeypatch.setattr(ops, "read", lambda x, read=ops.read: sizes.append(x.nbytes) or read(x))
    sampler = Sampler(Request("", range(0, V3_SIZE, 50), Sampling(**settings)))
    rows = np.stack([peaked(rng, V3_SIZE) for _ in range(16)])
    for position, row in enumerate(listed(ops, rows, sampler.temperature), V3_SIZE):
        logprobs(row, sampler.choose(row, position), settings.get("logprobs", 0))
    assert sum(sizes) <= 16 * 2064 + most_rows * rows[0].nbytes
