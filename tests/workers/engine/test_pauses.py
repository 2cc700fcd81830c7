"""Steps that pause between layers, on a model whose layers take a second each."""

import random
from dataclasses import replace

import pytest

from moeray.workers.engine.chunk_costs import USEFUL_PARTS, ChunkCosts
from moeray.workers.engine.drafts.costs import FreeCosts
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import MOST_PAUSED, STREAMS_SHARE
from tests.workers.engine.drafts.drafters import Oracle
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of
from tests.workers.engine.test_snapshots import RecurrentModel

LAYERS = 20
LONG = request_of("long", prompt_of(1000))


@pytest.fixture(params=[FakeModel, RecurrentModel])
def driver(request):
    """Its pool holds the long prompt only once."""
    return Driver(request.param(pages=20, step_tokens=256, layers=LAYERS))


def test_a_short_request_is_served_within_a_step_of_a_long_one(driver):
    driver.overtake(LONG, request_of("short", prompt_of(40, seed=1)))
    assert driver.model.computed == 1000 + 3 + 40 + 3


def test_prefill_is_counted_before_its_step_ends_and_decode_is_not(driver):
    job = driver.add(LONG)
    driver.step()
    assert job.computed == 0 < driver.stepper.stats().prefilled_tokens < 256
    assert driver.run().stepper.stats().prefilled_tokens == pytest.approx(1000)


def test_a_stream_gets_its_share_of_the_time_after_every_layer(driver):
    driver.add(request_of("stream", [1], 200))
    driver.step()
    driver.add(LONG)
    began, counts = driver.model.now, []
    for _ in range(50):
        driver.step()
        counts.append(len(driver.tokens("stream")))
    assert all(counts[at + 2] > counts[at] for at in range(len(counts) - 2))
    share = 0.125 * counts[-1] / (driver.model.now - began)
    assert share == pytest.approx(STREAMS_SHARE, abs=0.02)


def test_a_client_that_gives_up_within_each_step_still_gets_further(driver):
    for _ in range(4 * LAYERS // 3):
        job = driver.add(LONG)
        for _ in range(3):
            driver.step()
        assert [event.finish for event in driver.stepper.cancel(job)] == ["cancelled"]
        assert driver.stepper.cancel(job) == [] and driver.stepper.stats().running == 0
        driver.check_accounting()
    assert driver.answer(LONG) == 960
    assert driver.model.computed < 1000 + 64 and driver.stepper.stats().used_pages == 0


def test_a_cancelled_step_gives_way_to_any_other_request(driver):
    job = driver.add(request_of("cancelled", prompt_of(300, seed=1)))
    driver.step()
    driver.stepper.cancel(job)
    began = driver.model.now
    driver.add(request_of("other", prompt_of(1270, seed=2), 1))  # which needs every page
    while not driver.events["other"]:
        driver.step()
    assert driver.model.now - began < 5 * (LAYERS + 1) and not driver.events["cancelled"]
    assert driver.run().stepper.stats().used_pages == 0


def seconds_to_a_token(driver, request):
    began = driver.model.now
    driver.add(request)
    while not driver.events[request.id]:
        driver.step()
    return driver.model.now - began


def test_a_request_that_is_sent_again_takes_over_its_cancelled_steps_place():
    driver, short = (
        Driver(FakeModel(400, 20_000, layers=LAYERS)),
        request_of("b", prompt_of(200, 2)),
    )
    driver.add(request_of("long", prompt_of(10_000, 1)))
    job = driver.add(request_of("a", short.prompt))
    driver.step()
    driver.stepper.cancel(job)
    assert seconds_to_a_token(driver, short) < 2.2 * LAYERS


def test_cancelled_steps_do_not_keep_a_request_out():
    driver = Driver(FakeModel(400, layers=LAYERS))
    for seed in range(MOST_PAUSED):
        job = driver.add(request_of(str(seed), prompt_of(1000, seed)))
        driver.step()
        driver.stepper.cancel(job)
    assert seconds_to_a_token(driver, request_of("short", prompt_of(10, 9))) < LAYERS + 1


@pytest.mark.parametrize("recurrent", [False, True])
def test_drafts_cancels_and_shortages_between_layers_leave_no_trace(recurrent):
    for seed in range(150):
        rng, texts, jobs = random.Random(seed), {}, []
        sizes = {"pages": rng.choice([10, 12, 40]), "step_tokens": rng.choice([128, 512])}
        model = (RecurrentModel if recurrent else FakeModel)(**sizes, layers=4)
        driver = Driver(model, drafters=[Flickering(texts, rng)])
        driver.stepper.speculator.costs = FreeCosts()
        for turn in range(30):
            for n in range(rng.choice([0, 0, 0, 0, 1, 3])):
                length = rng.choice([60, 129, 257, rng.randint(1, 260)])
                request = request_of(f"{turn}.{n}", prompt_of(300, rng.randrange(4))[:length], 8)
                texts[request.id] = [*request.prompt, *expected(request)]
                jobs.append(driver.add(request))
            if jobs and rng.random() < 0.08:
                driver.stepper.cancel(rng.choice(jobs))
            driver.step()
        driver.run()
        for job in jobs:
            found = [*job.request.prompt, *driver.tokens(job.request.id)]
            assert found == texts[job.request.id][: len(found)], seed
        assert not any(event.error for events in driver.events.values() for event in events)
        slots = driver.stepper.scheduler.slots
        assert not slots or slots.pool.free == slots.pool.size, seed


class Flickering(Oracle):
    """Its drafts differ from one call to the next."""

    def __init__(self, texts, rng):
        super().__init__(texts)
        self._rng = rng

    def extend(self, drafts):
        return {j: guess for j, guess in super().extend(drafts).items() if self._rng.random() < 0.7}


def test_few_steps_are_paused_at_once():
    driver, most = Driver(FakeModel(layers=LAYERS)), 0
    requests = [request_of(str(n), prompt_of(400 - 40 * n, n)) for n in range(8)]
    for request in requests:
        driver.add(request)
        driver.step()
        most = max(most, len(driver.stepper.scheduler.paused))
    driver.run()
    assert most == MOST_PAUSED and all(driver.tokens(r.id) == expected(r) for r in requests)


def sizes_beside_a_stream(layers, fixed, token, most=1024):
    costs, job, sizes = ChunkCosts(layers), Job(LONG, 4096), [4]
    for _ in range(30):
        costs.measure(job, sizes[-1], fixed + token * sizes[-1])
        sizes.append(costs.beside_streams(job, 1024, most))
    return costs, sorted(sizes[-9:])[4]


def test_chunks_stay_whole_where_their_layers_are_brief():
    assert sizes_beside_a_stream(61, fixed=1, token=0.005)[1] == 1024


@pytest.mark.parametrize(
    ("fixed", "token", "size"), [(1, 0.005, 3072), (1, 0.02, 1475), (40, 0.005, 1024)]
)
def test_chunks_grow_only_while_their_layers_stay_brief(fixed, token, size):
    assert sizes_beside_a_stream(61, fixed, token, 3072)[1] == pytest.approx(size, abs=1)


def test_chunks_shrink_until_their_layers_are_brief():
    assert sizes_beside_a_stream(24, fixed=0.1, token=0.05)[1] == pytest.approx(238, abs=1)


@pytest.mark.parametrize("fixed", [0.3, 0.8, 1.2])
def test_chunks_do_not_shrink_to_where_their_fixed_cost_wastes_the_machine(fixed):
    costs, size = sizes_beside_a_stream(2, fixed, token=0.012)
    assert costs.fixed_seconds == pytest.approx(fixed)
    assert size == pytest.approx(USEFUL_PARTS * fixed / 0.012, abs=1)


@pytest.fixture(params=[FakeModel, RecurrentModel])
def growing(request):
    model = request.param(pages=200, context=8192, step_tokens=3072, layers=2)
    model.capacity = replace(model.capacity, growth=(4096, 2048))
    return Driver(model)


def chunk_sizes(model):
    return [count for step in model.steps for _, count in step if count > 1]


def test_chunks_grow_as_far_as_the_plan_allows(growing):
    request = request_of("a", prompt_of(7000), 1)
    growing.answer(request)
    assert growing.tokens("a") == expected(request)
    assert chunk_sizes(growing.model) == [3072, 2048, 1024, 856]


def test_chunks_of_slow_layers_do_not_grow_beside_a_stream(growing):
    growing.add(request_of("stream", prompt_of(1, seed=1), 2000))
    growing.step()
    growing.answer(request_of("a", prompt_of(4000), 1))
    assert max(chunk_sizes(growing.model)) <= 1024


def test_a_short_prefix_of_a_grown_chunk_is_computed_once():
    model = FakeModel(pages=200, context=8192, step_tokens=3072, layers=LAYERS)
    model.capacity = replace(model.capacity, growth=(4096, 2048))
    driver, prompt = Driver(model), prompt_of(3000)
    driver.add(request_of("long", prompt, 1))
    driver.step()
    driver.add(request_of("short", [*prompt[:640], *prompt_of(10, seed=1)], 1))
    driver.run()
    assert model.computed == 3000 + 10
