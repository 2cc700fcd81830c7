"""The choice between two sources, on a simulated clock."""

from functools import cache
from types import SimpleNamespace

import pytest

from moeray.workers.engine.drafts import speculator
from moeray.workers.engine.drafts.acceptance import AcceptanceRates
from moeray.workers.engine.drafts.drafter import Guess
from tests.workers.engine.drafts.drafters import Oracle
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of

REQUESTS = {id: request_of(id, prompt_of(4, seed), 400) for seed, id in enumerate("ab")}


@cache
def texts():
    return {id: [*request.prompt, *expected(request)] for id, request in REQUESTS.items()}


class Scripted(Oracle):
    """`right` gives its odds for a job, or None where it has no guess."""

    def __init__(self, clock, right, cost):
        super().__init__(texts())
        self._clock, self._right, self._cost = clock, right, cost

    def extend(self, drafts):
        self._clock.now += self._cost
        guesses = {}
        for job, draft in drafts.items():
            self.share = self._right(job)
            guesses |= {} if self.share is None else super().extend({job: draft})
        return guesses


@pytest.fixture
def seconds(monkeypatch):
    """For those requests, with sources given as (right, cost)."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def pass_time(spans, _):
        clock.now += sum(len(span.tokens) for span in spans) ** 0.4

    def seconds(ids, *sources):
        began, drafters = clock.now, [Scripted(clock, *source) for source in sources]
        driver = Driver(FakeModel(step_spans=16), drafters=drafters, clock=lambda: clock.now)
        driver.model.after_step = pass_time
        stats = driver.run(*map(REQUESTS.get, ids)).stepper.stats()
        assert all(driver.tokens(id) == texts()[id][4:] for id in ids)
        assert stats.accepted_tokens <= stats.draft_tokens and stats.drafts <= stats.steps * len(
            ids
        )
        seconds.steps = driver.model.steps
        return clock.now - began

    return seconds


LAYER = (lambda job: 0.8), 0.1


@pytest.mark.parametrize("worse", [(lambda job: 0.2, 0), (lambda job: 0.85, 0.8)])
def test_a_source_that_is_wrong_or_dear_costs_little(seconds, worse):
    alone = seconds("a", LAYER)
    assert max(seconds("a", worse, LAYER), seconds("a", LAYER, worse)) < 1.1 * alone
    assert seconds("a", worse) > 1.2 * alone


def test_together_they_beat_either_where_only_some_passages_are_copied(seconds):
    ngrams = (lambda job: 1 if job.length // 50 % 2 else None), 0
    assert seconds("a", ngrams, LAYER) < 0.96 * min(seconds("a", ngrams), seconds("a", LAYER))


def test_streams_of_one_step_may_use_different_sources(seconds):
    seconds("ab", *((lambda job, id=id: 0.9 if job.request.id == id else None, 0) for id in "ab"))
    shared = [min(count for _, count in step) for step in seconds.steps if len(step) == 2]
    assert sum(count > 1 for count in shared) > len(shared) / 2


def test_guesses_after_a_wrong_one_do_not_count():
    rates, fresh = AcceptanceRates(), AcceptanceRates()
    rates.score([Guess(1, 0), Guess(2, 1)], [9, 9])
    assert rates.of(0) < fresh.of(0) and rates.of(1) == fresh.of(1)
