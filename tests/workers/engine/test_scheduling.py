import itertools
import random

import numpy as np
import pytest

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Sampling
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.errors import ExpertsLoading, ExpertsUnavailable
from moeray.workers.models.step import Capacity
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of


def test_a_prompt_alone_is_computed_in_full_steps():
    driver = Driver()
    assert driver.answer(request_of("a", prompt_of(600), 2)) == 0
    assert driver.model.steps == [[(0, 256)], [(256, 256)], [(512, 88)], [(600, 1)]]


def test_a_wrong_page_changes_the_fake_models_answer():
    driver, request = Driver(), request_of("a", prompt_of(200), 8)
    driver.answer(request)
    driver.model.cache[[0, 1]] = driver.model.cache[[1, 0]]
    assert driver.run(request).tokens("a") != expected(request)


@pytest.mark.parametrize(("length", "cached"), [(63, 0), (64, 0), (65, 64), (128, 64), (200, 192)])
def test_a_repeated_prompt_reuses_its_full_pages(length, cached):
    driver, request = Driver(), request_of("a", prompt_of(length))
    assert [driver.answer(request), driver.answer(request)] == [0, cached]


def test_generated_tokens_are_reused_by_the_next_turn():
    driver, first = Driver(), request_of("a", prompt_of(30), 110)
    driver.answer(first)
    assert driver.answer(request_of("b", [*first.prompt, *driver.tokens("a"), 5])) == 128


def test_equal_pages_after_different_ones_are_not_shared():
    driver, tail = Driver(), prompt_of(130)
    driver.answer(request_of("a", prompt_of(64, seed=1) + tail))
    assert driver.answer(request_of("b", prompt_of(64, seed=2) + tail)) == 0


def test_salts_keep_tenants_apart():
    driver, prompt = Driver(), prompt_of(100)
    salts = ["x", "y", "", "x"]
    assert [driver.answer(request_of("a", prompt, cache_salt=s)) for s in salts] == [0, 0, 0, 64]


def test_concurrent_requests_compute_their_prefix_once():
    prefix = prompt_of(640)
    requests = [request_of(str(i), prefix + prompt_of(10, seed=i + 1), 1) for i in range(4)]
    driver = Driver().run(*requests)
    assert [driver.tokens(r.id) for r in requests] == [expected(r) for r in requests]
    assert driver.model.computed == 640 + 4 * 10


def test_the_pool_evicts_the_end_of_the_oldest_prefix_first():
    driver = Driver(FakeModel(pages=8))
    old, new = (request_of("a", prompt_of(193, seed), 1) for seed in (1, 2))
    driver.answer(old)
    driver.answer(new)
    driver.answer(request_of("c", prompt_of(129, seed=3), 1))
    assert [driver.answer(new), driver.answer(old)] == [192, 128]


def test_short_requests_keep_to_memory_already_touched():
    driver = Driver()
    for seed in range(5):
        driver.answer(request_of("a", prompt_of(20, seed)))
    assert (driver.model.cache[1:] == 7).all()


def test_one_request_may_fill_the_pool():
    driver = Driver(FakeModel(pages=8, context=512)).run(request_of("a", prompt_of(500), 100))
    assert driver.tokens("a") == expected(request_of("a", prompt_of(500), 12))
    assert driver.last("a").finish == "length"


def test_requests_that_outgrow_the_pool_take_turns():
    requests = [request_of(str(i), prompt_of(60, i), 150) for i in range(3)]
    driver = Driver(FakeModel(pages=4, context=256)).run(*requests)
    assert driver.stepper.stats().preemptions > 0
    for request in requests:
        assert driver.tokens(request.id) == expected(request)
        assert driver.last(request.id).cached_tokens == 0  # its own pages are no cache hit


def test_a_stop_token_ends_a_request():
    tokens = expected(request_of("a", prompt_of(5), 6))
    driver = Driver().run(request_of("a", prompt_of(5), 6, stop_tokens=[tokens[2]]))
    assert (driver.tokens("a"), driver.last("a").finish) == (tokens[:3], "stop")


def test_a_resumed_stream_continues_exactly():
    sampling = Sampling(seed=3, frequency_penalty=1.5, repetition_penalty=1.3)
    tokens = expected(request_of("a", prompt_of(70), 40, sampling=sampling))
    resumed = request_of("a", prompt_of(70), 40, sampling=sampling, generated=tokens[:25])
    assert Driver().run(resumed).tokens("a") == tokens[25:]


def test_a_cancelled_prefill_frees_its_pages_and_keeps_its_work():
    driver, request = Driver(), request_of("a", prompt_of(1000))
    job = driver.add(request)
    driver.step()
    assert [event.finish for event in driver.stepper.cancel(job)] == ["cancelled"]
    assert driver.stepper.cancel(job) == []
    assert driver.stepper.stats().used_pages == 0
    assert driver.answer(request) == 256


def test_a_short_prompt_does_not_wait_for_a_long_one():
    driver = Driver()
    driver.add(request_of("long", prompt_of(3000)))
    driver.step()
    driver.add(request_of("short", prompt_of(20, seed=1)))
    driver.step()
    assert len(driver.tokens("short")) == 1


def test_a_first_token_waits_for_no_chunk_of_a_long_prompt():
    scheduler = Scheduler(Capacity(pages=400, context=20_000))
    scheduler.waiting += [Job(request_of("", prompt_of(n, n)), 20_000) for n in (9000, 20, 300)]
    scheduler.admit()
    assert [chunk.stop for chunk in scheduler.plan().chunks] == [20, 300]


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_gives_the_plain_answers_and_returns_every_page(seed):
    rng = random.Random(seed)
    pages = rng.randint(5, 12)
    limits = rng.choice([5, 48, 200]), rng.randint(1, 6)
    model = FakeModel(pages, pages * PAGE_TOKENS, *limits, layers=rng.choice([1, 3, 5]))
    driver, jobs, cancelled = Driver(model), [], set()

    def lose_experts(spans, logits):
        if len(model.steps) % 7 == 0:
            for span in spans:  # a void step leaves anything at all in its own positions
                model.cache[span.pages[span.start // PAGE_TOKENS], span.start % PAGE_TOKENS] = 1
            raise ExpertsUnavailable

    model.after_step = lose_experts
    while len(jobs) < 14 or driver.stepper.busy:
        if len(jobs) < 14 and rng.random() < 0.2:
            prompt = prompt_of(rng.choice([0, 64, 128, 150]), seed=rng.randrange(2))
            prompt += prompt_of(rng.choice([1, 2, 63, 64]), seed=rng.randrange(3))
            jobs.append(driver.add(request_of(str(len(jobs)), prompt, rng.randint(1, 100))))
        if jobs and rng.random() < 0.02 and driver.stepper.cancel(job := rng.choice(jobs)):
            cancelled.add(job)
        driver.step()
        driver.check_accounting()

    assert driver.stepper.stats().used_pages == 0
    for job in jobs:
        tokens, wanted = driver.tokens(job.request.id), expected(job.request)
        assert tokens == (wanted[: len(tokens)] if job in cancelled else wanted)


def test_a_void_step_is_retried_after_a_reconnect():
    down = [True]

    def fail_while_down(spans, logits):
        if down and spans[0].start:
            raise ExpertsUnavailable

    driver = Driver(reconnect=down.clear)
    driver.model.after_step = fail_while_down
    driver.answer(request_of("a", prompt_of(300)))
    assert driver.stepper.stats().voided_steps == 1


def test_experts_that_stay_away_end_every_request_but_not_the_engine():
    def fail(*_):
        driver.model.now += 1
        raise ExpertsUnavailable("shard 1 is dead")

    driver = Driver(FakeModel(step_spans=1), reconnect=fail, recovery=5)
    driver.model.after_step = fail
    driver.run(request_of("running", prompt_of(100)), request_of("waiting", prompt_of(9)))
    for id in ("running", "waiting"):
        assert [event.finish for event in driver.events[id]] == ["unavailable"]
        assert "shard 1 is dead" in driver.last(id).error
    driver.model.after_step = lambda *_: None
    assert driver.answer(request_of("a", prompt_of(100))) == 0


def test_requests_wait_for_as_long_as_the_experts_keep_loading():
    def lose(*_):
        if driver.model.now < 100:
            raise ExpertsUnavailable

    def reconnect():
        driver.model.now += 1
        if driver.model.now < 100:
            raise ExpertsUnavailable if int(driver.model.now) % 4 else ExpertsLoading

    driver = Driver(reconnect=reconnect, recovery=5)
    driver.model.after_step = lose
    driver.answer(request_of("a", prompt_of(100)))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("length", [150, 600])
def test_bad_logits_fail_one_request_and_leave_nothing_cached(poison, length):
    def spoil(spans, logits):
        for span, row in zip(spans, logits, strict=True):
            if len(span.tokens) > 100:
                row[11] = poison

    driver = Driver()
    driver.model.after_step = spoil
    good, bad = request_of("good", prompt_of(9, seed=1)), request_of("bad", prompt_of(length))
    driver.run(good, bad)
    assert driver.tokens("good") == expected(good)
    assert (driver.tokens("bad"), driver.last("bad").finish) == ([], "error")
    assert "NaN" in driver.last("bad").error
    start = next(start for step in driver.model.steps for start, count in step if count > 100)
    assert not driver.model.cache[1:4].reshape(-1, 2)[start:].any()
    driver.model.after_step = lambda *_: None
    assert driver.answer(bad) == 0


def test_a_short_prompt_passes_one_that_waits_for_pages_and_never_delays_it():
    def steps_until_the_long_one_starts(with_others):
        driver = Driver(FakeModel(pages=8, context=512))
        driver.add(request_of("holder", prompt_of(130, 1), 20))
        driver.step()
        job = driver.add(long := request_of("long", prompt_of(440, 2), 2))
        for steps in itertools.count():
            if with_others:
                driver.add(request_of(f"short {steps}", prompt_of(2, steps), 30))
            driver.step()
            if job.pages:
                assert not with_others or driver.tokens("short 0")
                assert driver.run().tokens("long") == expected(long)
                return steps

    assert steps_until_the_long_one_starts(True) == steps_until_the_long_one_starts(False) > 10


def test_one_requests_many_choices_give_way_to_another_request():
    driver = Driver(FakeModel(pages=256))
    most = Scheduler(driver.model.capacity).max_running
    choices = [request_of(str(n), prompt_of(3), 50, group="hog") for n in range(2 * most)]
    for request in choices:
        driver.add(request)
    driver.step()
    driver.add(request_of("other", prompt_of(2), 1, group="other"))
    driver.step()
    assert driver.last("other").finish == "length"
    driver.run()
    assert all(driver.tokens(request.id) == expected(request) for request in choices)


def test_a_batch_that_fills_the_pool_takes_turns_with_another_request():
    driver = Driver(FakeModel(pages=16, context=1024))
    for n in range(8):
        driver.add(request_of(str(n), prompt_of(600, n), 5, group="batch"))
    driver.step()
    driver.add(request_of("other", prompt_of(600, 99), 1, group="other"))
    while not driver.events["other"]:
        driver.step()
    assert [bool(driver.events[str(n)]) for n in range(8)] == [True] + [False] * 7
