"""The drafters beside real decoders, with random weights."""

from dataclasses import replace

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Sampling
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation import draft_model
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.ngram import NgramDrafter
from tests.support.oracle import random_tokens
from tests.support.running import make_threads
from tests.workers.engine.drafts.drafters import Oracle, eager
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of
from tests.workers.engine.store.test_saving import flush

GREEDY = Sampling(temperature=0, logprobs=3)
CAPACITY = Capacity(32, 1024)


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(draft_model, "CATCH_UP_SHARE", 1e9)


@pytest.mark.parametrize(
    ("family", "type", "kv_dtype"),
    [("v3", "Q4_K", "bf16"), ("granite", "Q6_K", "q8"), ("glm-5", "Q8_0", "q8")],
)
def test_deterministic_tokens_and_logprobs_are_the_same_bits(
    models, unhurried, family, type, kv_dtype
):
    checkpoint = open_checkpoint(models.gguf(family, type=type))[0]
    threads, capacity = (
        ThreadPool(make_threads().cpus, None, True),
        replace(CAPACITY, kv_dtype=kv_dtype),
    )
    model = load_model(checkpoint, Plan(capacity), threads)
    few = replace(GREEDY, logit_bias=[(token, 50) for token in range(3)])  # so that it repeats
    requests = [
        request_of("a", random_tokens(490, 256), 50, sampling=GREEDY),  # into a second split
        request_of("b", random_tokens(30, 256, 1), 70, sampling=few),
    ]
    plain = Driver(model).run(*requests)
    texts = {r.id: [*r.prompt, *plain.tokens(r.id)] for r in requests}
    twin = load_model(checkpoint, Plan(capacity).of_draft(checkpoint.spec), threads)
    for drafter in (Oracle(texts), NgramDrafter(), ModelDrafter(twin, model.spec.vocab_size)):
        driver = eager(drafter, model).run(*requests)
        assert driver.events == plain.events
        assert driver.stepper.stats().accepted_tokens > 10, drafter


# From here on, the draft model is a twin of a fake target. Its greedy guesses are all right exactly
# if its own KV is.


def twins(*arguments, pages=64, context=4096):
    draft = FakeModel(pages, context, step_spans=32)
    return draft, eager(ModelDrafter(draft, 97), FakeModel(pages, step_spans=16), *arguments)


def greedy(id, prompt, max_tokens=80, **fields):
    return request_of(id, prompt, max_tokens, sampling=Sampling(temperature=0), **fields)


def is_always_right(driver):
    stats = driver.stepper.stats()
    return stats.accepted_tokens == stats.draft_tokens > stats.generated_tokens / 2


@pytest.mark.parametrize("pages", [7, 64])
def test_its_kv_stays_right_through_twins_evictions_and_preemptions(unhurried, pages):
    _, driver = twins(pages=pages)
    for seed in (0, 1, 0):
        requests = [greedy(str(n), prompt_of(n // 2 * 30 + 100, seed), 150) for n in range(4)]
        driver.run(*requests)
        assert all(driver.tokens(r.id) == expected(r) for r in requests)
    assert is_always_right(driver) and bool(driver.stepper.stats().preemptions) == (pages == 7)


def test_its_kv_is_right_again_after_rejections(unhurried):
    _, driver = twins()
    driver.answer(sampled := request_of("a", prompt_of(40), 200, sampling=Sampling(1, 0.2)))
    before = driver.stepper.stats()
    driver.answer(greedy("b", [*sampled.prompt, *driver.tokens("a")]))
    after = driver.stepper.stats()
    assert 20 < before.accepted_tokens < before.draft_tokens
    assert (
        after.accepted_tokens - before.accepted_tokens == after.draft_tokens - before.draft_tokens
    )


def test_it_reuses_a_prefix_but_not_another_tenants(unhurried):
    draft, driver = twins()
    for salt, reused in (("x", False), ("x", True), ("y", False)):
        draft.steps.clear()
        driver.answer(greedy("a", prompt_of(650), cache_salt=salt))
        assert (draft.computed < 200) == reused


def test_it_catches_up_on_a_restored_prompt_within_its_share_of_each_step(tmp_path, monkeypatch):
    request = greedy("a", prompt_of(1000), 200)
    flush(Driver(store=DiskStore(tmp_path)).run(replace(request, max_tokens=1)))
    draft, driver = twins(DiskStore(tmp_path))
    drafter, follow = driver.stepper.speculator.sources[0].drafter, ModelDrafter.follow
    # A token of the draft model takes a second, and a step of the target 100.
    monkeypatch.setattr(
        draft_model, "time", type("Clock", (), {"perf_counter": lambda: draft.computed})
    )
    spent = []

    def timed(kept, _):
        before = draft.computed
        follow(drafter, kept, 100)
        spent.append(draft.computed - before)

    drafter.follow = timed
    assert driver.answer(request) == 960
    assert max(spent) <= 20 + draft_model.NEAR_TOKENS and sum(spent[:40]) <= 20 * 40
    assert is_always_right(driver)


def test_it_rests_while_steps_have_no_room_for_drafts(unhurried):
    draft, driver = twins()
    driver.run(*(greedy(str(n), [n], 40) for n in range(16)))
    assert not draft.steps


def test_it_stops_at_its_own_context(unhurried):
    draft, driver = twins(context=128)
    driver.answer(greedy("a", prompt_of(60), 100))
    assert max(start + count for [(start, count)] in draft.steps) == 128


def test_nan_in_the_draft_model_costs_one_request_its_drafts(unhurried, caplog):
    draft, driver = twins()
    draft.after_step = lambda _, logits: logits.fill(np.nan)
    driver.answer(request := greedy("a", prompt_of(100)))
    assert len(draft.steps) == 1 and not draft.cache[0].any() and "NaN" in caplog.text
    draft.after_step = lambda *_: None
    driver.answer(request)
    assert driver.stepper.stats().accepted_tokens == driver.stepper.stats().draft_tokens > 50


def test_ids_that_only_one_model_has_reach_neither(unhurried):
    draft = FakeModel(step_spans=32)
    draft.spec = replace(draft.spec, vocab_size=90)
    driver = eager(ModelDrafter(draft, 40), FakeModel(step_spans=16))
    read, guessed = set(), set()
    draft.after_step = lambda spans, _: read.update(spans[0].tokens)
    driver.model.after_step = lambda spans, _: guessed.update(
        spans[0].tokens[1:][:15] if spans[0].start else ()
    )
    driver.answer(greedy("a", [*range(97)]))
    assert max(read) == 89 and max(guessed) < 40
