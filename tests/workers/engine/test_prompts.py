"""What a request can learn about its prompt."""

import random

import pytest

from moeray.workers.engine.messages import Sampling
from moeray.workers.engine.sampling import logprobs
from tests.workers.engine.fakes import (
    Driver,
    FakeModel,
    expected,
    kv_rows,
    logits_of,
    prompt_of,
    request_of,
)


def test_each_chunk_reports_its_progress_if_asked():
    driver = Driver()
    driver.answer(request_of("quiet", prompt_of(200)))
    driver.answer(request_of("told", prompt_of(900), 1, reports_progress=True))
    assert all(event.token is not None for event in driver.events["quiet"])
    progress = [(event.computed, event.cached_tokens) for event in driver.events["told"][:-1]]
    assert progress == [(448, 192), (704, 192)]


def test_a_request_for_no_tokens_only_computes_its_prompt():
    driver = Driver().run(request_of("warm", prompt_of(128), 0))
    (event,) = driver.events["warm"]
    assert (event.token, event.finish) == (None, "length")
    assert driver.answer(request_of("next", prompt_of(130))) == 128


@pytest.mark.parametrize("seed", range(8))
def test_every_prompt_token_is_scored_once_whatever_is_cached_or_preempted(seed):
    rng = random.Random(seed)
    driver = Driver(FakeModel(pages=5, step_spans=rng.choice([2, 8, 70])))
    driver.answer(request_of("grows", prompt_of(130), 1))
    requests = [
        request_of(
            str(index),
            prompt_of(length),
            rng.choice([0, 1, 90]),
            sampling=Sampling(logprobs=2),
            scores_prompt=True,
        )
        for index, length in enumerate(rng.sample([1, 2, 60, 64, 65, 129, 200], 5))
    ]
    driver.run(*requests)
    for request in requests:
        prompt, events = request.prompt, driver.events[request.id]
        assert [score for event in events for score in event.prompt_scores] == [
            logprobs(logits_of(kv_rows(prompt[:at])), prompt[at], 2) for at in range(1, len(prompt))
        ]
        assert driver.tokens(request.id) == expected(request)
