import itertools

import numpy as np
import pytest
import torch
import transformers

from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import (
    GROUPS,
    Penalties,
    Sampler,
    candidates,
    crossing,
    largest,
    logprobs,
)


def random_logits(size, spread, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(spread)


def probabilities(logits, sampling):
    ids, weights = candidates(logits, sampling)
    full = np.zeros(len(logits))
    full[slice(None) if ids is None else ids] = weights
    return full / full.sum()


@pytest.mark.parametrize("size", [7, 600, 9155])
@pytest.mark.parametrize("spread", [0.5, 4, 10])
def test_filters_match_transformers(size, spread):
    logits = random_logits(size, spread)
    for temperature, top_k, top_p, min_p in itertools.product(
        [0.6, 1.0, 1.7], [0, 1, 40, 2000], [0.0, 0.3, 0.95, 1.0], [0.0, 0.05]
    ):
        scores = torch.tensor(logits[None], dtype=torch.float64)
        for warper in (
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or size),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ):
            scores = warper(None, scores)
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        wanted = scores.softmax(-1)[0].numpy()
        # Rounding may move the edge of a nucleus of thousands by a token.
        assert np.abs(probabilities(logits, sampling) - wanted).sum() < 1e-4, sampling


def test_penalties_match_transformers_and_the_openai_formula():
    sampling = Sampling(
        temperature=0, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=0.7
    )
    prompt, generated = [3, 3, 8, 1, 12], [8, 2]
    sampler = Sampler(Request("a", prompt, sampling, generated=generated))
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.4)
    for step in range(200):
        logits = random_logits(20, 2, seed=step)
        scores = repetition(torch.tensor([prompt + generated]), torch.tensor(logits[None]))[0]
        counts = torch.bincount(torch.tensor(generated), minlength=20)
        scores = scores - 0.3 * counts - 0.7 * (counts > 0)
        generated = [*generated, sampler.choose(logits, step)]
        assert generated[-1] == scores.argmax()
        assert (logits == random_logits(20, 2, seed=step)).all()


def crowded_logits():
    """Most of the weight is in one group and in the last token, which no whole row holds."""
    logits = random_logits(3 * GROUPS + 10, 1)
    logits[[5, 5 + GROUPS, 5 + 3 * GROUPS, 700, -1]] = [9, 8, 8.5, 7, 9]
    return logits


@pytest.mark.parametrize(
    "logits", [random_logits(5, 1), random_logits(9155, 2), crowded_logits()], ids=len
)
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(temperature=1.5), Sampling(temperature=0.8, top_p=0.7)]
)
def test_draws_follow_the_distribution(logits, sampling):
    sampler, draws = Sampler(Request("a", [0], sampling)), 6000
    counts = np.bincount([sampler.choose(logits, at) for at in range(draws)], minlength=len(logits))
    wanted = probabilities(logits, sampling)
    assert not counts[wanted == 0].any()
    for order in (slice(None), logits.argsort()):
        gaps = np.cumsum((counts / draws - wanted)[order])
        assert np.abs(gaps).max() < 1.95 / draws**0.5  # Kolmogorov's test, at 0.1%


def test_a_draw_depends_on_seed_and_position_alone():
    logits = np.zeros(5000, np.float32)

    def draws(seed, positions):
        sampler = Sampler(Request("a", [0], Sampling(seed=seed)))
        return [sampler.choose(logits, position) for position in positions]

    assert draws(-1, range(8)) == draws(-1, range(7, -1, -1))[::-1]
    assert len({*draws(-1, range(8)), *draws(2**64, range(8))}) == 16


@pytest.mark.parametrize("share", [0.0, 0.5, 1 - 2**-53, 1.0])
def test_a_token_of_no_weight_is_never_drawn(share):
    rng = np.random.default_rng(0)
    for size in (3, 513, 5000):
        weights = np.zeros(size, np.float32)
        weights[rng.integers(1, size - 1, 20)] = rng.random(20) + 0.01
        assert weights[crossing(weights, share)] > 0


def test_the_largest_are_found_wherever_they_lie():
    assert largest(crowded_logits(), 4).tolist() == [5, 5 + GROUPS, 5 + 3 * GROUPS, 3 * GROUPS + 9]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1e-30),
        Sampling(temperature=1e-5, top_p=0.5),
        Sampling(temperature=1e-5),
        Sampling(min_p=1),
        Sampling(repetition_penalty=1e-300, temperature=1e-5),
    ],
)
def test_extreme_settings_give_the_likeliest_token(sampling):
    logits = random_logits(1000, 10)
    best = int(logits.argmax())
    assert Sampler(Request("a", [best], sampling)).choose(logits, 1) == best


@pytest.mark.parametrize("count", [0, 5, 20])
def test_logprobs_match_torch(count):
    logits = random_logits(49_155, 4)
    wanted = torch.tensor(logits).double().log_softmax(-1)
    chosen, top = logprobs(logits, 17, count)
    assert chosen == pytest.approx(wanted[17].item(), abs=1e-5)
    assert [token for token, _ in top] == wanted.topk(count).indices.tolist()
    assert [value for _, value in top] == pytest.approx(wanted.topk(count).values, abs=1e-5)


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.999}, {"min_p": 1e-3}])
def test_logit_bias_shifts_the_odds_and_bans(filters):
    logits = np.full(3000, -50, np.float32)
    logits[[7, 8, 9]] = 0, 0, 30
    before = logits.copy()
    bias = [(7, np.log(3)), (9, -np.inf)]
    sampler = Sampler(Request("r", [0], Sampling(logit_bias=bias, **filters)))
    drawn = [sampler.choose(logits, position) for position in range(1000)]
    assert set(drawn) == {7, 8} and drawn.count(7) == pytest.approx(750, abs=45)
    assert (logits == before).all()


@pytest.mark.parametrize("resumed", [0, 3, 9])
def test_the_penalties_count_only_their_window(resumed):
    sampling = Sampling(repetition_penalty=1.4, frequency_penalty=0.3, penalty_window=5)
    tokens, logits = np.random.default_rng(0).integers(6, size=30).tolist(), random_logits(8, 2)
    penalties = Penalties(Request("", tokens[:7], sampling, generated=tokens[7 : 7 + resumed]))
    for end in range(7 + resumed, 30):
        window = tokens[end - 5 : end]
        wanted = transformers.RepetitionPenaltyLogitsProcessor(1.4)(
            torch.tensor([window]), torch.tensor(logits[None])
        )[0].numpy()
        wanted -= 0.3 * np.bincount(np.array(tokens[max(7, end - 5) : end], int), minlength=8)
        penalties.apply(penalized := logits.copy())
        assert np.allclose(penalized, wanted, atol=1e-6)
        penalties.count(tokens[end])


def test_no_stop_token_comes_before_min_tokens():
    sampler = Sampler(Request("", [0] * 4, Sampling(temperature=0, min_tokens=2), stop_tokens=[2]))
    logits = np.arange(3, dtype=np.float32)
    assert [sampler.choose(logits, position) for position in (4, 5, 6)] == [1, 1, 2]
