import random

import numpy as np
import pytest

from moeray.workers.engine.job import Job
from moeray.workers.speculation.ngram import NgramDrafter, longest_match
from tests.workers.engine.fakes import request_of


def job_of(tokens):
    return Job(request_of("a", tokens, None), 1 << 20)


def drafted(drafter, job, most=8):
    guesses = []
    while len(guesses) < most:
        if not (guess := drafter.extend({job: [guess.token for guess in guesses]}).get(job)):
            break
        guesses.append(guess)
    return guesses


def tokens_of(guesses):
    return [guess.token for guess in guesses]


@pytest.mark.parametrize("seed", range(5))
def test_the_match_is_the_longest_that_a_plain_search_finds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        tokens = rng.choices(range(rng.choice([1, 2, 5])), k=rng.randrange(1, 30))
        lengths = {
            place: max(n for n in range(place + 1) if tokens[:place][::-1][:n] == tokens[::-1][:n])
            for place in range(1, len(tokens))
        }
        best = max(lengths.values(), default=0)
        match = longest_match(np.array(tokens, np.int32))
        assert match.places == [place for place, n in lengths.items() if n == best > 0]
        assert match.length == best or not best


def test_it_copies_from_the_prompt_and_from_the_reply():
    drafter, job = NgramDrafter(), job_of([*range(100, 120), 1, 104, 105])
    guesses = drafted(drafter, job)
    assert tokens_of(guesses) == [*range(106, 114)] and guesses[0].grade < guesses[-1].grade
    for token in (106, 7, 8, 9):
        job.append(token)
    assert drafted(drafter, job) == []
    job.append(7)
    assert tokens_of(drafted(drafter, job))[:3] == [8, 9, 7]


def test_after_an_edit_it_goes_on_in_the_same_passage():
    first, second, third = ([*range(at, at + 10), 5] for at in (100, 200, 300))
    drafter, job = NgramDrafter(), job_of([*first, *second, *third, 400, 1])
    for token in [*first[:-2], 9, 5]:
        drafted(drafter, job)
        job.append(token)
    assert tokens_of(drafted(drafter, job)) == second[:8]


def test_one_replaced_token_does_not_lose_the_passage():
    drafter, job = NgramDrafter(), job_of([*range(100, 130), 9, 1])
    for token in [*range(100, 110), 9]:
        drafted(drafter, job)
        job.append(token)
    assert tokens_of(drafted(drafter, job)) == [*range(111, 119)]


def test_a_long_run_of_one_token_is_continued():
    assert tokens_of(drafted(NgramDrafter(), job_of([3] * 200_000))) == [3] * 8
