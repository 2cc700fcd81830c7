"""The engine against a real store, and against ones that misbehave."""

import random
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path

import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.workers.engine.store import blocks, restorer
from tests.workers.engine.fakes import Driver, FakeModel, expected, prompt_of, request_of, seed_of

REQUEST = request_of("a", prompt_of(650))


class FaultyStore(DiskStore):
    def __init__(self, folder, **faults):
        self.faults = faults
        super().__init__(folder)

    def match(self, keys):
        self.faults.get("match", list)()
        return super().match(keys)

    def load(self, keys):
        self.faults.get("load", list)()
        return super().load(keys)

    def save(self, blocks):
        if blocks:
            self.faults.get("save", list)()
        return super().save(blocks)


def refuse():
    raise OSError("No space left on device")


def flush(driver):
    driver.stepper.close(time.monotonic() + 30)


def answer_once(store, request=REQUEST, seed=None):
    """Start an engine, check one answer, shut down, and return the cached tokens."""
    driver = Driver(store=store, seed=seed)
    cached = driver.answer(request)
    flush(driver)
    return cached


@pytest.fixture(autouse=True)
def three_blocks_a_call(monkeypatch):
    monkeypatch.setattr(blocks, "CALL_BYTES", 3 * 256)


@pytest.fixture
def hang():
    released = threading.Event()
    yield released.wait
    released.set()


def test_any_prefix_is_restored_after_a_restart(tmp_path):
    assert [answer_once(DiskStore(tmp_path)) for _ in range(2)] == [0, 640]
    branch = request_of("b", [*REQUEST.prompt[:300], *prompt_of(100, seed=1)])
    assert answer_once(DiskStore(tmp_path), branch) == 256


def test_another_model_or_salt_finds_nothing(tmp_path):
    store = DiskStore(tmp_path)
    answer_once(store)
    assert answer_once(store, seed=seed_of(b"other")) == 0
    assert answer_once(store, request_of("a", REQUEST.prompt, cache_salt="tenant")) == 0


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_block_costs_one_chunk_and_is_replaced(tmp_path, damage):
    answer_once(DiskStore(tmp_path))
    damage(sorted(tmp_path.glob("*/*/*"), key=lambda path: path.stat().st_mtime_ns)[1])
    assert [answer_once(DiskStore(tmp_path)) for _ in range(2)] == [640 - 256, 640]


def test_a_prompt_is_restored_from_the_moment_that_the_store_can_be_read(tmp_path):
    answer_once(DiskStore(tmp_path))
    driver = Driver(store=DiskStore(tmp_path), seed=(seed := Future()))
    driver.model.after_step = lambda *_: seed.done() or seed.set_result(b"model")
    assert driver.answer(REQUEST) == 640 - 256


def test_a_backlog_of_pages_shrinks_during_a_long_prefill(tmp_path):
    driver = Driver(store=(store := DiskStore(tmp_path)), seed=(seed := Future()))
    job = driver.add(request_of("a", prompt_of(4000)))
    for _ in range(6):
        driver.step()
    seed.set_result(b"model")
    for _ in range(3):
        driver.step()
        wait([call for call, _ in driver.stepper._saver._calls])
    assert store.stats().blocks == job.full_pages


def test_blocks_that_only_the_pool_still_has_are_saved_again(tmp_path):
    driver = Driver(store=DiskStore(tmp_path))
    driver.answer(REQUEST)
    while driver.stepper.stats().unsaved_pages:
        driver.step()
    for path in tmp_path.glob("*/*/*"):
        path.unlink()
    driver.answer(REQUEST)
    flush(driver)
    assert answer_once(DiskStore(tmp_path)) == 640


@pytest.mark.parametrize("call", ["match", "load"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_store_that_cannot_be_read_costs_only_speed(tmp_path, monkeypatch, hang, call, hangs):
    answer_once(DiskStore(tmp_path))
    monkeypatch.setattr(restorer, "PATIENCE_SECONDS", 0.05)
    driver = Driver(store=FaultyStore(tmp_path, **{call: hang if hangs else refuse}))
    assert driver.answer(REQUEST) == 0
    assert driver.stepper.stats().store_errors == (1 if hangs else 3)
    if hangs:  # and nobody else waits for it
        driver.answer(request_of("b", prompt_of(200, seed=1)))
        assert driver.stepper.stats().store_errors == 1


def test_a_stream_flows_while_another_request_waits_for_the_store(tmp_path, monkeypatch, hang):
    monkeypatch.setattr(restorer, "PATIENCE_SECONDS", 600)
    driver = Driver(store=FaultyStore(tmp_path, match=hang))
    paused = driver.add(REQUEST)
    driver.add(request_of("stream", [1], 10))
    for _ in range(10):
        driver.step()
    assert (len(driver.tokens("stream")), driver.tokens("a")) == (10, [])
    driver.stepper.cancel(paused)
    assert driver.stepper.stats().used_pages == 0


def test_a_stuck_writer_holds_at_most_four_steps_of_copies(tmp_path, hang):
    model, copied = FakeModel(), []
    model.read_page = lambda page: copied.append(page) or FakeModel.read_page(model, page)
    driver = Driver(model, FaultyStore(tmp_path, save=hang))
    for seed in range(3):
        driver.answer(request_of("a", prompt_of(3000, seed)))
    assert len(copied) == 16
    assert driver.stepper.stats().unsaved_pages <= model.capacity.pages + 16
    driver.stepper.close(deadline=0)


def test_the_rest_of_a_prefix_that_does_not_fit_is_not_copied(tmp_path):
    model, copied, store = FakeModel(), [], DiskStore(tmp_path, 2000)
    model.read_page = lambda page: copied.append(page) or FakeModel.read_page(model, page)
    driver = Driver(model, store, seed := Future())
    driver.answer(request := request_of("a", prompt_of(4000)))
    seed.set_result(b"model")
    flush(driver)
    assert (store.stats().blocks, store.stats().refused) == (5, 1)
    assert len(copied) < 4000 // 64 // 2
    assert answer_once(store, request) == 5 * 64


def test_pages_are_saved_once_the_disk_has_room_again(tmp_path):
    store = FaultyStore(tmp_path, save=refuse)
    driver = Driver(store=store)
    driver.answer(REQUEST)
    while not driver.stepper.stats().store_errors:
        driver.step()
    store.faults.clear()
    flush(driver)
    assert answer_once(store) == 640


def test_serving_does_not_wait_for_the_fingerprint(tmp_path):
    seed = Future()
    driver = Driver(FakeModel(pages=12), DiskStore(tmp_path), seed)
    other = request_of("b", prompt_of(330, seed=1))
    driver.answer(REQUEST)
    driver.answer(other)  # evicts the end of the first before it can be saved
    seed.set_result(b"model")
    flush(driver)
    assert [answer_once(DiskStore(tmp_path), request) for request in (REQUEST, other)] == [384, 320]


@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_through_a_small_pool_and_store_gives_the_plain_answers(tmp_path, seed):
    rng = random.Random(seed)
    driver, jobs, cancelled = Driver(FakeModel(7), DiskStore(tmp_path, 8000)), [], set()
    while len(jobs) < 25 or driver.stepper.busy:
        if len(jobs) < 25 and rng.random() < 0.3:
            prompt = prompt_of(rng.randint(60, 330), seed=rng.randrange(4))
            jobs.append(driver.add(request_of(str(len(jobs)), prompt, rng.randint(1, 70))))
        if jobs and rng.random() < 0.02 and driver.stepper.cancel(job := rng.choice(jobs)):
            cancelled.add(job)
        driver.step()
    flush(driver)
    stats = driver.stepper.stats()
    assert (stats.used_pages, stats.store_errors) == (0, 0)
    assert stats.restored_tokens > 0
    for job in set(jobs) - cancelled:
        assert driver.tokens(job.request.id) == expected(job.request)
