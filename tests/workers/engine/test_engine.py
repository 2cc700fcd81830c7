import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.workers.engine.messages import TOKEN_GAPS, QueueFull, Sampling
from moeray.workers.engine.stepper import FAULTS_IN_A_ROW
from moeray.workers.errors import UserError
from tests.workers.engine.fakes import (
    VOCAB,
    FakeModel,
    Served,
    expected,
    prompt_of,
    request_of,
    seed_of,
)


@pytest.fixture
def served():
    with closing(Served(FakeModel(pages=8, context=4096), max_requests=2)) as served:
        yield served


def test_a_request_streams_its_tokens_and_is_counted(served):
    request = request_of("a", prompt_of(100), 5, sampling=Sampling(temperature=0, logprobs=2))
    for cached in (0, 64):
        events = served.ask(request)
        assert [event.token for event in events] == expected(request)
        assert [event.finish for event in events] == [None] * 4 + ["length"]
        assert all(e.top_logprobs[0] == (e.token, e.logprob) for e in events)
        assert {event.cached_tokens for event in events} == {cached}
    stats = served.engine.stats()
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (200, 64, 10)
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)


def test_the_time_between_tokens_is_counted_for_each_request(served):
    served.model.after_step = lambda *_: time.sleep(0.021)
    for id in "ab":
        served.engine.submit(request_of(id, [1], 4))
    for _ in "ab":
        served.until_finish()
    served.ask(request_of("a", [1], 1))  # a first token follows none
    stats = served.engine.stats()
    assert sum(stats.token_gaps) == sum(stats.token_gaps[TOKEN_GAPS.index(0.03) :]) == 6
    assert stats.token_gap_seconds > 6 * 0.021


def test_the_pool_bounds_the_context(served):
    events = served.ask(request_of("a", prompt_of(500), None))
    assert (len(events), events[-1].finish) == (12, "length")


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ([], 1, "empty"),
        ([1] * 600, 1, "600 .* 512"),
        ([1] * 512, 1, "512 .* 512"),
        ([1, VOCAB], 1, f"id {VOCAB}"),
        ([-1, 1], 1, "id -1"),
        ([2**70], 1, "unknown"),
        ([1], -1, "at least 0"),
    ],
)
def test_a_bad_request_is_refused(served, prompt, max_tokens, message):
    with pytest.raises(UserError, match=message):
        served.engine.submit(request_of("a", prompt, max_tokens))
    assert served.engine.stats().waiting == 0


def test_the_queue_is_bounded_and_cancel_stops_within_a_chunk(served):
    entered, released = served.hold_steps()
    served.engine.submit(request_of("a", prompt_of(500)))
    assert entered.wait(30)
    with pytest.raises(UserError, match="still open"):
        served.engine.submit(request_of("a", [1]))
    served.engine.submit(request_of("b", [1]))
    served.engine._samplers = None  # a full engine compiles no grammar
    with pytest.raises(QueueFull):
        served.engine.submit(request_of("c", [1]))
    for id in ("a", "a", "b", "unknown"):
        served.engine.cancel(id)
    released.set()
    assert [served.until_finish()[0].finish for _ in "ab"] == ["cancelled"] * 2
    assert served.model.steps == [[(0, 256)]]
    assert served.engine.stats().used_pages == 0


def test_a_fault_ends_its_requests_and_a_lasting_one_the_engine(served):
    def ask(after_step):
        served.model.after_step = after_step
        return served.ask(request_of("a", [1]))[-1]

    assert "ZeroDivisionError" in ask(lambda *_: 1 / 0).error
    assert ask(lambda *_: None).finish == "length"
    assert served.engine.stats().failure is None
    assert {ask(lambda *_: 1 / 0).finish for _ in range(FAULTS_IN_A_ROW)} == {"error"}
    assert "ZeroDivisionError" in served.engine.stats().failure
    assert ask(lambda *_: None).finish == "unavailable"


def test_a_reply_whose_grammar_breaks_down_ends_as_an_error():
    broken = SimpleNamespace(choose=lambda *_: 0, temperature=1, failure="It could not be held.")
    with closing(Served(samplers=lambda _: broken)) as served:
        (event,) = served.ask(request_of("a", [1], stop_tokens=[0]))
    assert (event.finish, event.error) == ("error", broken.failure)


def test_close_ends_requests_even_while_a_step_hangs(served):
    entered, released = served.hold_steps()
    served.engine.submit(request_of("a", [1]))
    assert entered.wait(30)
    served.close(timeout=0)
    assert served.events.get_nowait().finish == "unavailable"
    released.set()
    served.close()
    assert served.events.empty()


def test_an_idle_engine_calls_its_hook():
    called = threading.Event()
    with closing(Served(refresh=called.set)):
        assert called.wait(30)


def test_close_flushes_prompt_and_reply_for_the_next_start(tmp_path):
    first = request_of("a", prompt_of(1000), 100)
    with closing(Served(store=DiskStore(tmp_path), seed=seed_of())) as served:
        reply = [event.token for event in served.ask(first)]
    second = request_of("b", [*first.prompt, *reply, 1])
    with closing(Served(store=DiskStore(tmp_path), seed=seed_of())) as served:
        events = served.ask(second)
    assert [event.token for event in events] == expected(second)
    assert events[0].cached_tokens == served.engine.stats().restored_tokens == 1088
