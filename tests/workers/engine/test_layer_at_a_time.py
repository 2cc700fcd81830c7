"""Steps of one prompt that exceed the model's buffers, on a model whose layers take a second."""

from dataclasses import replace

import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.workers.engine.scheduler import MOST_LONG
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of
from tests.workers.engine.test_snapshots import RecurrentModel

LAYERS, STEP, LONG_STEP = 10, 256, 8192
LONG = request_of("long", prompt_of(10_000), reports_progress=True)


def model_of(kind, pages=600, **more):
    model = kind(pages=pages, context=20_000, step_tokens=STEP, layers=LAYERS, **more)
    model.capacity = replace(model.capacity, long_step_tokens=LONG_STEP)
    return model


@pytest.fixture(params=[FakeModel, RecurrentModel])
def kind(request):
    return request.param


def test_a_stream_flows_beside_it_and_does_not_shorten_it(kind):
    driver, stream = Driver(model_of(kind)), request_of("stream", [1], 200)
    driver.add(stream)
    driver.step()
    job = driver.add(LONG)
    while not job.computed:
        driver.step()
    assert job.computed == LONG_STEP and len(driver.tokens("stream")) > LAYERS
    driver.run()
    assert (driver.tokens("long"), driver.tokens("stream")) == (expected(LONG), expected(stream))
    assert not getattr(driver.model, "wrong", None)


def test_progress_is_reported_after_each_layer():
    events = Driver(model_of(FakeModel)).run(LONG).events["long"]
    done = [event.computed for event in events if event.token is None]
    assert done == sorted(set(done)) and done[-1] < len(LONG.prompt)
    assert done[:LAYERS] == [LONG_STEP * layer // LAYERS for layer in range(1, LAYERS + 1)]


def test_a_cancel_is_served_at_once_and_a_retry_computes_nothing_twice(kind):
    driver = Driver(model_of(kind))
    job = driver.add(LONG)
    driver.step()
    assert [event.finish for event in driver.stepper.cancel(job)] == ["cancelled"]
    assert driver.answer(LONG) == LONG_STEP
    assert driver.model.computed == len(LONG.prompt) + 3


def test_a_short_request_passes_one_that_could_use_every_slot():
    driver = Driver(model_of(RecurrentModel, slots=8))
    driver.overtake(LONG, request_of("short", prompt_of(200, seed=1)))
    assert not driver.model.wrong


def test_cancelled_ones_make_way_for_the_next():
    driver = Driver(model_of(FakeModel))
    for seed in range(MOST_LONG):
        job = driver.add(request_of(str(seed), prompt_of(9000, seed + 1)))
        driver.step()
        driver.stepper.cancel(job)
    driver.answer(LONG)
    assert driver.model.steps[0] == [(0, LONG_STEP)]


def test_a_short_request_does_not_wait_for_the_few_pages_that_it_shares(kind):
    driver = Driver(model_of(kind))
    driver.overtake(LONG, request_of("short", [*LONG.prompt[:200], 1, 2, 3]))
    driver.check_accounting()


def test_only_a_few_are_under_way_at_once():
    driver = Driver(model_of(FakeModel))
    for seed, tokens in enumerate((8000, 4000, 2000, 1000)):
        driver.add(request_of(str(seed), prompt_of(tokens, seed)))
        driver.step()
    sizes = [batch.chunks[0].tokens for batch in driver.stepper.scheduler.paused]
    assert sizes == [8000, 4000, STEP, STEP] and MOST_LONG == 2


def test_a_kill_loses_only_the_step_that_is_under_way(kind, tmp_path):
    driver = Driver(model_of(kind), DiskStore(tmp_path, 1 << 40))
    job = driver.add(LONG)
    while not job.computed:
        driver.step()
    while driver.stepper.stats().unsaved_pages:
        driver.stepper.save()
    assert Driver(model_of(kind), DiskStore(tmp_path, 1 << 40)).answer(LONG) == LONG_STEP
