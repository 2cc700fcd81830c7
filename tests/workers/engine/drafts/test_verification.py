"""Whatever is drafted, the events are those of an engine that drafts nothing."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.workers.engine import stepper
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.engine.drafts.drafter import Guess
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import ExpertsUnavailable
from tests.workers.engine import test_guidance as guided
from tests.workers.engine.drafts.drafters import WRONG, Oracle, eager
from tests.workers.engine.fakes import (
    SPEC,
    VOCAB,
    Driver,
    FakeModel,
    expected,
    kv_rows,
    logits_of,
    prompt_of,
    request_of,
)
from tests.workers.engine.store.test_saving import flush

SAMPLINGS = [
    Sampling(temperature=0, logprobs=2),
    Sampling(seed=1),
    Sampling(seed=2, temperature=0.7, top_k=20, top_p=0.9, logprobs=0),
    Sampling(seed=3, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.3),
    Sampling(seed=4, min_p=0.1, logit_bias=[(5, 2.0), (WRONG, -np.inf)]),
]
REQUEST = request_of("a", prompt_of(60), 150, sampling=SAMPLINGS[-1])


def model_of(**sizes):
    return FakeModel(step_spans=16, **sizes)


def oracle_for(*requests, share=0.8):
    return Oracle({r.id: [*r.prompt, *expected(r)] for r in requests}, share)


def settled(events):
    """How much of a prompt is found cached depends on what ran beside it."""
    return [replace(event, cached_tokens=0) for event in events]


def check_shared_pages(driver, requests):
    """Each page that others can find holds the rows of its own tokens."""
    checked = 0
    for request in requests:
        job = Job(replace(request, generated=[*request.generated, *driver.tokens(request.id)]), 999)
        for place, key in enumerate(job.keys):
            if (page := driver.stepper.scheduler.pool.find(key)) is not None:
                rows = kv_rows(job.tokens)[64 * place : 64 * (place + 1)]
                np.testing.assert_array_equal(driver.model.cache[page], rows)
                checked += 1
    assert checked


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_in_a_small_pool(seed):
    rng, requests = random.Random(seed), []
    for id in map(str, range(6)):
        prompt = prompt_of(rng.choice([1, 63, 64, 65, 130]), rng.randrange(2))
        request = request_of(id, prompt, rng.randrange(140), sampling=rng.choice(SAMPLINGS))
        requests.append(request)
    oracle = oracle_for(*requests, share=rng.choice([0.5, 0.9, 1]))
    requests = [
        replace(
            request,
            stop_tokens=rng.choice([(), (), (7,)]),
            generated=(resumed := expected(request)[: rng.choice([0, 0, 5])]),
            scores_prompt=not resumed and rng.random() < 0.2,
        )
        for request in requests
    ]
    driver, waiting = eager(oracle, model_of(pages=rng.choice([5, 7, 64]))), list(requests)
    while waiting or driver.stepper.busy:
        if waiting and rng.random() < 0.3:
            driver.add(waiting.pop())
        driver.step()
        driver.check_accounting()
    for request in requests:
        plain = Driver(model_of()).run(request)
        assert driver.tokens(request.id) == plain.tokens(request.id)
        if not request.scores_prompt:  # whose events follow its chunks
            assert settled(driver.events[request.id]) == settled(plain.events[request.id])
    check_shared_pages(driver, requests)
    stats = driver.stepper.stats()
    assert 0 < stats.accepted_tokens <= stats.draft_tokens and not oracle.known
    assert stats.generated_tokens == sum(len(driver.tokens(r.id)) for r in requests)


def test_right_drafts_fill_steps_to_the_fast_paths_limit_and_stop_at_max_tokens():
    driver = eager(oracle_for(REQUEST, share=1), model_of())
    driver.answer(REQUEST)
    counts = [count for [(_, count)] in driver.model.steps[1:]]
    stats = driver.stepper.stats()
    assert max(counts) == 16 and sum(counts) == 149 and len(counts) < 15
    assert stats.accepted_tokens == stats.draft_tokens == 149 - len(counts)


def test_a_stop_token_inside_a_draft_is_the_last_event():
    tokens = expected(REQUEST)
    at = next(at for at in range(40, 150) if tokens[at] not in tokens[:at])
    driver = eager(oracle_for(REQUEST, share=1), model_of())
    driver.run(replace(REQUEST, stop_tokens=[tokens[at]]))
    assert (driver.tokens("a"), driver.last("a").finish) == (tokens[: at + 1], "stop")
    assert driver.model.computed > 60 + at


def test_the_store_gets_no_rejected_token(tmp_path):
    driver = eager(oracle_for(REQUEST, share=0.6), model_of(), DiskStore(tmp_path))
    driver.answer(REQUEST)
    flush(driver)
    follow_up = request_of("b", [*REQUEST.prompt, *expected(REQUEST)])
    assert Driver(store=DiskStore(tmp_path)).answer(follow_up) == 192


def test_the_drafter_follows_each_kept_position_once_at_its_row():
    requests = [REQUEST, request_of("b", prompt_of(300, 1), 40)]
    driver, steps = eager(oracle := oracle_for(*requests), model_of()), []
    driver.model.after_step = lambda spans, _: steps.append([t for s in spans for t in s.tokens])
    driver.run(*requests)
    followed = {request.id: [] for request in requests}
    for tokens, kept in zip(steps, oracle.kept, strict=True):
        for each in kept:
            followed[each.job.request.id] += tokens[each.row : each.row + each.stop - each.start]
    assert followed == {id: text[:-1] for id, text in oracle.texts.items()}


def test_a_drafted_step_is_not_measured_as_a_prompt():
    driver = eager(oracle_for(REQUEST, share=1), model_of())
    job = driver.add(REQUEST)
    driver.step()
    measured = job.last_chunk
    driver.run()
    assert job.last_chunk == measured


@pytest.mark.parametrize("where", ["model", "extend", "follow"])
def test_a_passing_failure_costs_at_most_a_step(where, monkeypatch):
    driver, rng = eager(oracle := oracle_for(REQUEST), model_of()), random.Random(1)
    owner, name = (driver.model, "after_step") if where == "model" else (oracle, where)
    works = getattr(owner, name)

    def flaky(*arguments):
        if rng.random() < 0.2:
            raise (OSError if where == "follow" else ExpertsUnavailable)("gone")
        return works(*arguments)

    monkeypatch.setattr(owner, name, flaky)
    driver.answer(REQUEST)
    assert (driver.stepper.stats().voided_steps > 0) == (where != "follow")


def poisoned_by(token):
    """That token's KV is bad, and spoils every row of any span whose pages hold it."""
    model = model_of()

    def spoil(spans, logits):
        row = 0
        for span in spans:
            if (model.cache[list(span.pages)] == [token, 9999]).all(axis=2).any():
                logits[row : row + span.logits] = np.nan
            for at, each in enumerate(span.tokens, span.start):
                if each == token:
                    model.cache[span.pages[at // 64], at % 64] = token, 9999
                    logits[row : row + span.logits] = np.nan
            row += span.logits

    model.after_step = spoil
    return model


def test_a_wrong_guess_that_gives_nan_harms_nothing():
    request = replace(REQUEST, prompt=[token or 1 for token in REQUEST.prompt])
    driver = eager(oracle_for(request), poisoned_by(WRONG))
    driver.answer(request)
    assert driver.stepper.stats().accepted_tokens
    check_shared_pages(driver, [request])


def test_a_right_guess_that_gives_nan_fails_where_it_would_have():
    tokens = expected(REQUEST)
    bad = next(token for token in tokens[30:] if token not in [*REQUEST.prompt, *tokens[:30]])
    driver = eager(oracle_for(REQUEST, share=1), poisoned_by(bad)).run(REQUEST)
    assert driver.events == Driver(poisoned_by(bad)).run(REQUEST).events
    assert driver.last("a").finish == "error"


def test_a_context_shifts_at_the_same_tokens(monkeypatch):
    monkeypatch.setattr(stepper, "shift_back", lambda *_: None)
    request, context_shift = replace(REQUEST, max_tokens=500), ContextShift.of(SPEC, 200, 0)
    plain = Driver(model_of(context=200, pages=4), context_shift=context_shift).run(request)
    oracle = Oracle({"a": [*request.prompt, *plain.tokens("a")]}, 0.95)
    driver = eager(oracle, model_of(context=200, pages=4), context_shift=context_shift).run(request)
    assert driver.events == plain.events
    assert driver.stepper.stats().shifted_tokens and len(driver.model.steps) < 100


samplers = guided.samplers


@pytest.mark.parametrize("seed", range(4))
def test_a_thinking_budget_and_a_grammar_hold(samplers, seed, monkeypatch):
    monkeypatch.setattr("tests.workers.engine.fakes.VOCAB", guided.SIZE)
    monkeypatch.setattr("tests.workers.engine.fakes.Sampler", samplers)
    request = replace(guided.request(guided.JSON, "thinking", 9, seed=seed), max_tokens=200)
    plain = Driver(model_of()).run(request)
    tokens = plain.tokens("r")
    assert (tokens[9], plain.last("r").finish) == (guided.THOUGHT, "stop")
    driver = eager(Oracle({"r": [*request.prompt, *tokens]}), model_of()).run(request)
    assert driver.events == plain.events and driver.stepper.stats().accepted_tokens > 9


class Likeliest(Oracle):
    def _guess(self, job, drafted):
        return Guess(int(logits_of(kv_rows(job.tokens)).argmax()), 0)


def test_sampled_pairs_follow_the_models_distribution():
    """Favouring drafts, or drawing twice after a rejection, would move the likeliest token most."""
    prompt, draws, temperature = [3], 3000, 0.3

    def softmax(tokens):
        weights = np.exp(logits_of(kv_rows(tokens)).astype(float) / temperature)
        return weights / weights.sum()

    odds = np.array([softmax(prompt)[a] * softmax([*prompt, a]) for a in range(VOCAB)])
    driver, found = eager(Likeliest({}), FakeModel(step_spans=2)), Counter()
    for seed in range(draws):
        driver.run(request_of("a", prompt, 2, sampling=Sampling(seed, temperature)))
        found[tuple(driver.tokens("a"))] += 1
    stats = driver.stepper.stats()
    assert stats.drafts == draws and 0.1 < stats.accepted_tokens / draws < 0.9
    common = [tuple(pair) for pair in np.argwhere(odds * draws >= 10)]
    means = np.array([odds[pair] * draws for pair in common])
    counts = np.array([found[pair] for pair in common])
    means, counts = np.append(means, draws - means.sum()), np.append(counts, draws - counts.sum())
    chi_square, freedom = ((counts - means) ** 2 / means).sum(), len(common)
    assert freedom > 20 and chi_square < freedom + 4 * (2 * freedom) ** 0.5
