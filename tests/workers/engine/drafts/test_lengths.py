"""The choice of length, on a simulated clock."""

import random
from types import SimpleNamespace

import pytest

from moeray.workers.engine.drafts import speculator
from moeray.workers.engine.drafts.costs import Costs
from tests.workers.engine.drafts.drafters import Oracle
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of

REQUEST = request_of("a", prompt_of(4), 600)
CURVES = {
    "dense": lambda tokens: max(1 + tokens / 50, tokens / 6),
    "sparse": lambda tokens: tokens**0.5,
    "bound by arithmetic": lambda tokens: tokens,
}


@pytest.fixture(scope="module")
def text():
    return [*REQUEST.prompt, *expected(REQUEST)]


@pytest.fixture
def run(monkeypatch, text):
    """Returns the tokens per step of one token, and each step's size."""
    clock, rng = SimpleNamespace(now=0.0), random.Random(0)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run(cost, right, round_cost=0.0):
        class Timed(Oracle):
            def extend(self, drafts):
                clock.now += round_cost
                self.share = right(len(next(iter(drafts)).tokens))
                return super().extend(drafts)

        def pass_time(spans, _):
            clock.now += cost(len(spans[0].tokens)) / cost(1) * rng.uniform(0.9, 1.1)

        driver = Driver(
            FakeModel(step_spans=16), drafters=[Timed({"a": text})], clock=lambda: clock.now
        )
        driver.model.after_step = pass_time
        driver.run(REQUEST)
        return REQUEST.max_tokens / clock.now, [count for [(_, count)] in driver.model.steps]

    return run


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("right", "round_cost"), [(0, 0), (0.3, 0.3), (0.7, 0.1), (0.95, 0)])
def test_it_comes_close_to_the_best_fixed_length(run, curve, right, round_cost):
    cost = CURVES[curve]
    best = max(
        sum(right**n for n in range(length + 1))
        / (cost(length + 1) / cost(1) + length * round_cost)
        for length in range(16)
    )
    rate, _ = run(cost, lambda _: right, round_cost)
    assert rate > (0.93 if best == 1 else 0.85) * best


@pytest.mark.parametrize("round_cost", [0, 0.1])
def test_it_drops_to_no_drafts_and_comes_back(run, round_cost):
    _, sizes = run(CURVES["sparse"], lambda at: float(at > 300), round_cost)
    assert set(sizes[50:290]) == {1} and max(sizes[290:]) > 8


def test_a_hiccup_or_a_slower_machine_is_not_taken_for_the_cost_of_drafts():
    costs = Costs()
    for step in range(200):
        tokens = (1, 2, 4, 8, 16)[step % 5]
        costs.measure_step(1, tokens, tokens**0.3 * (1 + step / 50) * (100 if step == 190 else 1))
    assert costs.steps[1:] == pytest.approx([tokens**0.3 for tokens in range(1, 17)], rel=0.1)


def test_the_recording_of_a_graph_is_not_taken_for_it_either():
    costs = Costs()
    for step, tokens in enumerate([1, 2, 1, 4, 1, 2, 1, 4, 1, 1]):
        costs.measure_step(1, tokens, 50 if step in (1, 3) else 1)
    assert costs.steps[4] < 1.2
