"""The model's own layer as a drafter, in the engine."""

import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.engine.messages import Sampling
from moeray.workers.load import load_drafters, load_model
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation.mtp import MtpDrafter
from tests.support.mtp import MtpReference, compute
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import make_threads
from tests.workers.engine.drafts.drafters import eager
from tests.workers.engine.fakes import SPEC, Driver, request_of

CONTEXT = 256


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        return MtpReference.agreeing(family, moe_intermediate_size=64).save(
            tmp_path_factory.mktemp("mtp")
        )

    return save


def load(folder, mtp=True, kv_dtype="bf16", pages=12):
    capacity = Capacity(pages, CONTEXT, step_tokens=100, kv_dtype=kv_dtype)
    threads = ThreadPool(make_threads().cpus, None, invariant=True)
    return load_model(open_checkpoint(folder, mtp)[0], Plan(capacity), threads)


def drafting(model, **options):
    """Its `guesses` are each call's spans and logits."""
    layer, guess = model.mtp, model.mtp.guess
    driver = eager(MtpDrafter(layer), model, **options)
    driver.guesses = []

    def recorded(spans, states, shortlists):
        logits, after = guess(spans, states, shortlists)
        driver.guesses.append((spans, logits.copy()))
        return logits, after

    layer.guess = recorded
    return driver


def greedy(id, length, max_tokens, seed=0):
    prompt, sampling = random_tokens(length, 256, seed), Sampling(0, temperature=0, logprobs=2)
    return request_of(id, prompt, max_tokens, sampling=sampling)


def replies(driver):
    return {id: [(e.token, e.logprob) for e in events] for id, events in driver.events.items()}


@pytest.mark.parametrize(("family", "kv_dtype"), [("v3", "bf16"), ("glm", "q8"), ("glm-5", "q8")])
def test_drafts_are_accepted_and_change_neither_the_text_nor_a_page(saved, family, kv_dtype):
    """The pool is too small for all three, so one is preempted."""
    folder, requests = saved(family), [greedy(str(n), n, 40, seed=n) for n in (2, 60, 120)]
    driver = drafting(load(folder, kv_dtype=kv_dtype, pages=5))
    jobs = [driver.add(request) for request in requests]
    stats = driver.run().stepper.stats()
    assert replies(driver) == replies(Driver(load(folder, False, kv_dtype)).run(*requests))
    assert stats.drafts < stats.accepted_tokens < stats.draft_tokens and stats.preemptions

    plain, threads, checked = load(folder, kv_dtype=kv_dtype), driver.stepper.scheduler.pool, 0
    for job in jobs:
        for place, key in enumerate(job.keys):
            compute(plain, Span(job.tokens[64 * place : 64 * place + 64], 64 * place, range(4)))
            if (page := threads.find(key)) is not None:
                np.testing.assert_equal(driver.model.read_page(page), plain.read_page(place))
                checked += 1
    assert checked >= 2


def test_it_takes_turns_with_ngrams_and_its_kv_stays_right(saved):
    """The reply soon loops. N-grams then take over, until a penalty ends the loop."""
    folder, request = saved("v3"), greedy("a", 10, 200)
    few = [(token, 8.0) for token in range(6)]
    sampling = replace(request.sampling, logit_bias=few, frequency_penalty=0.3)
    request, model = replace(request, sampling=sampling), load(folder)
    driver = eager(load_drafters(model, None, Plan(model.capacity), model.ops.threads), model)
    speculator, chosen = driver.stepper.speculator, []
    propose = speculator.propose

    def recorded(batch):
        [chunk] = chunks = propose(batch)
        drafts = [draft.tokens[: len(chunk.draft)] == chunk.draft for [draft] in speculator._drafts]
        chosen.append(drafts.index(True) if sum(drafts) == 1 else None)
        return chunks

    speculator.propose, job = recorded, driver.add(request)
    assert replies(driver.run()) == replies(Driver(load(folder, False)).run(request))
    assert {0, 1} <= set(chosen) and 1 in chosen[chosen.index(0) :], chosen
    plain = load(folder)
    for place, key in enumerate(job.keys):
        compute(plain, Span(job.tokens[64 * place : 64 * place + 64], 64 * place, range(4)))
        page = driver.stepper.scheduler.pool.find(key)
        np.testing.assert_equal(model.read_page(page), plain.read_page(place))


@pytest.mark.parametrize("length", [129, 140])
def test_a_restored_prefix_drafts_as_a_computed_one(saved, tmp_path, length):
    """It was saved by a request that made no token. At 129, the first step has a draft."""
    folder, request = saved("v3"), greedy("a", length, 4)
    store = DiskStore(tmp_path)
    pinning = drafting(load(folder), store=store).run(greedy("pin", 128, 0))
    pinning.stepper.close(time.monotonic() + 30)
    restored = drafting(load(folder), store=store).run(request)
    assert restored.stepper.stats().restored_tokens == 128
    computed = drafting(load(folder)).run(greedy("before", 129, 1)).run(request)
    assert restored.guesses[0][0][0].start == length - (length == 129)
    np.testing.assert_equal(*([row for _, row in d.guesses] for d in (restored, computed)))


def test_after_a_context_shift_it_drafts_from_the_tokens_that_are_left(tmp_path):
    """Without attention in the model itself, a row depends only on its token and the one before."""
    reference = MtpReference("v3", moe_intermediate_size=64)
    for layer in reference.whole.model.layers[:-1]:
        layer.self_attn.o_proj.weight.zero_()
    driver = drafting(
        load(reference.save(tmp_path)), context_shift=ContextShift.of(SPEC, CONTEXT, 10)
    )
    driver.stepper.speculator.sources[0].probes = lambda _: True  # since no guess is right
    job = driver.add(greedy("a", CONTEXT - 5, 30))
    assert driver.run().stepper.stats().shifted_tokens == 64
    firsts = {
        span.start: logits[0]
        for [span], logits in driver.guesses
        if span.start < len(job.tokens) and span.tokens[0] == job.tokens[span.start]
    }
    assert len(firsts) > 20
    expected = reference.logprobs(job.tokens)[[start - 1 for start in firsts]]
    assert_right(expected, np.stack(list(firsts.values())))
