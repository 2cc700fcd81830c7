"""Context shift. With one layer a token's KV depends on no other token, so a shifted context must
give what transformers gives for the tokens that are left."""

import copy
import random
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine import stepper
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import UserError
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from tests.support.families import random_model
from tests.support.oracle import MEDIAN_LIMIT, P95_LIMIT, logprobs, random_tokens
from tests.support.running import make_threads
from tests.support.text import save_tokenizer
from tests.workers.engine.fakes import SPEC, Driver, FakeModel, Served, prompt_of, request_of

CONTEXT, KEPT, STRIDE = 400, 64, 128
SHIFT = ContextShift.of(SPEC, CONTEXT, 10)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    @cache
    def make(family):
        changes = {"first_k_dense_replace": 0} if family in ("v3", "v3.2") else {}
        reference = random_model(family, num_hidden_layers=1, **changes)
        copy.deepcopy(reference).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("m"))
        save_tokenizer(folder)
        return reference, open_checkpoint(folder)[0]

    def load(family, pages=7, kv_dtype="bf16"):
        reference, checkpoint = make(family)
        capacity = Capacity(pages, CONTEXT, kv_dtype=kv_dtype)
        return reference, load_model(checkpoint, Plan(capacity), make_threads())

    return load


def request(id, length, max_tokens, seed=0):
    sampling = Sampling(seed=seed, logprobs=0)
    return request_of(id, random_tokens(length, 256), max_tokens, sampling=sampling)


def is_right(reference, request, events):
    """Scores each token in the window that it was drawn in."""
    tokens = [*request.prompt, *(event.token for event in events)]
    dropped = [max(0, (at - CONTEXT) // STRIDE + 1) * STRIDE for at in range(len(tokens))]
    errors = []
    for gap in set(dropped[len(request.prompt) :]):
        rows = logprobs(reference, (tokens[:KEPT] + tokens[KEPT + gap :])[:CONTEXT])
        errors += [
            abs(rows[at - gap - 1, event.token] - event.logprob)
            for at, event in enumerate(events, len(request.prompt))
            if dropped[at] == gap
        ]
    assert len(errors) == request.max_tokens
    return np.median(errors) <= MEDIAN_LIMIT and np.percentile(errors, 95) <= P95_LIMIT


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8"])
@pytest.mark.parametrize("family", ["v3", "v3.2", "granite", "minimax", "llama"])
def test_a_reply_goes_on_past_the_context(one_layer, family, kv_dtype):
    reference, model = one_layer(family, kv_dtype=kv_dtype)
    driver = Driver(model, context_shift=SHIFT).run(asked := request("a", 390, 300))
    assert is_right(reference, asked, driver.events["a"])
    stats = driver.stepper.stats()
    assert (stats.shifted_tokens, stats.steps, stats.used_pages) == (3 * STRIDE, 300, 0)


def test_keys_that_are_not_turned_back_fail(one_layer, monkeypatch):
    monkeypatch.setattr(stepper, "shift_back", lambda *_: None)
    reference, model = one_layer("v3")
    driver = Driver(model, context_shift=SHIFT).run(asked := request("a", 390, 100))
    assert not is_right(reference, asked, driver.events["a"])


def test_an_oversized_prompt_loses_its_middle_and_keeps_its_prefix_for_the_next_turn(one_layer):
    reference, model = one_layer("v3")
    driver = Driver(model, context_shift=SHIFT).run(asked := request("a", 1000, 20))
    assert is_right(reference, asked, driver.events["a"])
    assert driver.run(request("b", 1030, 1)).last("b").cached_tokens == 320


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_share_pages_shift_and_are_preempted(one_layer, tmp_path, seed):
    rng = random.Random(seed)
    reference, model = one_layer("granite", pages=rng.choice([8, 9, 12]))
    driver = Driver(model, DiskStore(tmp_path), context_shift=SHIFT)
    requests = [request(str(n), rng.choice([330, 385, 399]), 220, n // 2) for n in range(3)]
    for asked in requests:
        driver.add(asked)
    while driver.stepper.busy:
        driver.step()
        driver.check_accounting()
    assert all(is_right(reference, asked, driver.events[asked.id]) for asked in requests)


def test_shifted_pages_reach_neither_the_store_nor_another_request(one_layer, tmp_path):
    store = DiskStore(tmp_path)
    driver = Driver(one_layer("v3", pages=30)[1], store, context_shift=SHIFT)
    driver.run(asked := request("a", 390, 130))
    left = [*asked.prompt[:KEPT], *asked.prompt[KEPT + STRIDE :], *driver.tokens("a")]
    while driver.stepper.stats().unsaved_pages:
        driver.stepper.save()
    assert store.stats().blocks == 390 // 64
    assert driver.run(request_of("b", left, 1)).last("b").cached_tokens == KEPT


def test_a_shifting_request_still_has_an_end(monkeypatch):
    monkeypatch.setattr(stepper, "shift_back", lambda *_: None)
    with closing(Served(FakeModel(context=200), context_shift=0)) as served:
        events = served.ask(request_of("a", prompt_of(1500), None))
        assert (len(events), events[-1].finish) == (100, "length")
        with pytest.raises(UserError, match=r"1600 .* 1600"):
            served.engine.submit(request_of("b", prompt_of(1600)))
        with pytest.raises(UserError, match=r"300 .* 200"):
            served.engine.submit(request_of("c", prompt_of(300), scores_prompt=True))
