"""Real engines behind real links, which break."""

import asyncio
import contextlib
import socket
import threading
import time
from dataclasses import replace

import pytest

from moeray.cluster.channels.link import LinkAddress
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.channels.stream import Stream, Unavailable
from moeray.cluster.placement import Member
from moeray.cluster.routing import dispatcher
from moeray.cluster.routing.dispatcher import MOST_LOSSES, Dispatcher
from moeray.cluster.status import Report, Status
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.messages import QueueFull, Sampling
from moeray.workers.errors import ExpertsUnavailable, UserError
from tests.cluster.scripted import eventually
from tests.e2e.server import free_port
from tests.workers.engine.fakes import FakeModel, expected, prompt_of, request_of

REQUEST = request_of("a", prompt_of(300), 40, sampling=Sampling(seed=3, presence_penalty=1))


STARTED = []


@pytest.fixture(autouse=True)
def _close_what_was_started():
    """Thousands of leftover threads would slow every later test."""
    yield
    while STARTED:
        link, engine = STARTED.pop()
        engine.close(0)
        link.close()


class Workers:
    def __init__(self, count, recovery=30):
        self.statuses, self.engines = [Status()] * count, []
        self.dispatcher = Dispatcher(self.reports, recovery)

    def reports(self):
        return [Report(Member(role="attention", index=i), s) for i, s in enumerate(self.statuses)]

    def start(self, index, dies_at=None, how="killed", **options):
        link, model = LinkServer("127.0.0.1", f"attention-{index}", coalesce=0), FakeModel()

        def fail(*_):
            if len(model.steps) != dies_at:
                return
            eventually(lambda: self.dispatcher._carried)  # or it would only be passed over
            if how == "closed":  # its status lags, and still says that it is ready
                threading.Thread(target=engine.close, args=[0]).start()
                return time.sleep(60)
            if how == "crashed":
                raise SystemExit("a bug")
            peer = next(iter(link._outboxes.values())).connection._peer
            self.statuses[index] = Status("silent")
            if how != "frozen":
                with contextlib.suppress(OSError):  # the router may have hung up first
                    peer.shutdown(socket.SHUT_RDWR)
            time.sleep(60)

        self.model, model.after_step = model, fail
        self.engines.append(engine := Engine(model, link.emit, **options))
        link.start(engine)
        STARTED.append((link, engine))
        self.statuses[index] = Status("ready", address=link.address)
        return self

    async def ask(self, request=REQUEST, session=""):
        stream, events = await self.dispatcher.open(request, True, session), []
        self.latest = stream
        while not (events and events[-1].finish):
            events += await asyncio.wait_for(stream.take(), 30)
        return events

    async def restart_each_time(self, **options):
        while True:
            await asyncio.sleep(0.05)
            if not self.statuses[0].ready or self.engines[-1].stats().failure:
                self.start(0, **options)


def tokens(events):
    return [event.token for event in events if event.token is not None]


@pytest.mark.parametrize("how", ["killed", "frozen", "closed", "crashed"])
@pytest.mark.parametrize("dies_at", [1, 20])
def test_a_stream_moves_with_no_token_lost_or_repeated(dies_at, how):
    workers = Workers(2).start(0, dies_at, how).start(1)
    events = asyncio.run(workers.ask())
    assert (tokens(events), events[-1].finish) == (expected(REQUEST), "length")
    assert workers.dispatcher.counters["resumed_requests"] == 1


def test_a_prompts_scores_arrive_once_each():
    request = replace(REQUEST, scores_prompt=True)
    scores = [
        [score for event in asyncio.run(workers.ask(request)) for score in event.prompt_scores]
        for workers in (Workers(2).start(0, dies_at=10).start(1), Workers(1).start(0))
    ]
    assert scores[0] == scores[1] and len(scores[0]) == 299


@pytest.mark.parametrize(("how", "cause"), [("killed", "stopped during"), ("crashed", "a bug")])
@pytest.mark.parametrize("dies_at", [9, 1])
def test_a_stream_outlasts_many_restarts_unless_it_never_gets_further(dies_at, how, cause):
    async def run():
        restarting = asyncio.create_task(workers.restart_each_time(dies_at=dies_at, how=how))
        events = await workers.ask()
        restarting.cancel()
        return events

    workers = Workers(1).start(0, dies_at, how)
    events = asyncio.run(run())
    if dies_at == 1:
        assert f"{MOST_LOSSES} attention workers in a row" in events[-1].error
        assert cause in events[-1].error and len(workers.engines) >= MOST_LOSSES
    else:
        assert tokens(events) == expected(REQUEST) and len(workers.engines) > MOST_LOSSES


@pytest.mark.parametrize(
    ("how", "others", "finish"),
    [("killed", 1, "length"), ("killed", 0, "unavailable"), ("closed", 1, "unavailable")],
)
def test_a_draining_server_moves_a_stream_only_from_a_death_and_only_at_once(how, others, finish):
    workers = Workers(2, recovery=3600).start(0, 5, how)
    if others:
        workers.start(1)
    workers.dispatcher.draining = True
    last = asyncio.run(workers.ask())[-1]
    assert last.finish == finish and (finish == "length" or "shutting down" in last.error)


def test_a_request_that_fails_on_a_sound_engine_is_not_moved():
    def lose_the_experts(*_):
        raise ExpertsUnavailable("gone")

    workers = Workers(2).start(0, recovery=0).start(1)
    workers.engines[0]._stepper._model.after_step = lose_the_experts
    assert "gone" in asyncio.run(workers.ask())[-1].error


@pytest.mark.parametrize("session", ["key", ""])
def test_a_conversation_stays_with_the_only_survivor_once_the_other_is_back(session):
    async def run():
        reply = tokens(await workers.ask(REQUEST, session))
        workers.start(0)
        workers.dispatcher._links["attention-1"].streams["another"] = Stream(None, "")
        await workers.ask(replace(REQUEST, id="e", prompt=REQUEST.prompt + reply), session)

    workers = Workers(2).start(0, dies_at=5).start(1)
    asyncio.run(run())
    assert workers.latest.worker == "attention-1"


def test_requests_are_refused_during_the_load_and_later_wait_for_a_stated_time(monkeypatch):
    async def run():
        with pytest.raises(Unavailable, match="attention-0 is starting"):
            await workers.ask()
        for _ in range(2):  # one that loses its worker, and one that finds none
            if not workers.engines:
                workers.start(0, dies_at=5)
            last = (await workers.ask())[-1]
            assert (last.finish, "for 0.3 seconds" in last.error) == ("unavailable", True)
        monkeypatch.setattr(dispatcher, "MOST_WAITING", 0)
        with pytest.raises(QueueFull):
            await workers.ask()

    workers = Workers(1, recovery=0.3)
    asyncio.run(run())


def test_a_request_waits_for_as_long_as_a_replacement_keeps_loading():
    async def run():
        asking = asyncio.create_task(workers.ask())
        while workers.statuses[0].ready or not workers.dispatcher._waiting:
            await asyncio.sleep(0.01)
        for step in range(1, 30):
            workers.statuses[0] = Status("loading", progress=step / 30)
            await asyncio.sleep(0.1)
        workers.start(0)
        return await asking

    workers = Workers(1, recovery=1.5).start(0, dies_at=5)
    assert tokens(asyncio.run(run())) == expected(REQUEST)


def test_a_worker_that_is_dead_or_full_is_passed_over():
    workers = Workers(3).start(1, max_requests=0).start(2)
    workers.statuses[0] = Status("ready", address=LinkAddress("127.0.0.1", free_port(), b""))
    assert tokens(asyncio.run(workers.ask())) == expected(REQUEST)
    with pytest.raises(QueueFull):
        asyncio.run(Workers(1).start(0, max_requests=0).ask())


def test_a_conversation_that_every_worker_refused_returns_to_its_own():
    async def run():
        await workers.ask(REQUEST, "key")
        for engine in workers.engines:
            engine._max_requests = 0
        with pytest.raises(QueueFull):
            await workers.ask(REQUEST, "key")
        for engine in workers.engines:
            engine._max_requests = 1
        await workers.ask(REQUEST, "key")

    workers = Workers(2).start(0).start(1)
    asyncio.run(run())
    assert workers.latest.worker == "attention-0"


@pytest.mark.parametrize("error", [None, UserError("a bad schema"), KeyError("a bug")])
def test_the_first_request_waits_out_a_restart_and_then_ends_as_it_would_have(error, monkeypatch):
    async def refuse(*_):
        raise error

    async def run():
        asyncio.get_running_loop().call_later(0.1, workers.start, 0)
        return (await workers.ask())[-1]

    if error:
        monkeypatch.setattr(dispatcher.LinkClient, "open", refuse)
    workers = Workers(1)
    workers.dispatcher.observe([Report(Member(role="attention"), Status("ready"))])
    last = asyncio.run(run())
    assert last.finish == ("error" if error else "length")
    assert last.invalid == isinstance(error, UserError)


def test_closing_a_stream_at_once_cancels_it():
    async def run():
        stream = await workers.dispatcher.open(replace(REQUEST, max_tokens=3000), True, "")
        stream.close()
        while workers.engines[0].busy or workers.dispatcher._carried:
            await asyncio.sleep(0.01)

    workers = Workers(1).start(0)
    asyncio.run(run())
    assert workers.engines[0].stats().generated_tokens < 3000


def test_an_unread_stream_leaves_the_engine_and_goes_on_unchanged_once_read(monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_UNREAD", 4)
    workers, request = Workers(1).start(0), replace(REQUEST, max_tokens=200)
    [engine] = workers.engines
    workers.model.after_step = lambda *_: time.sleep(0.002)

    async def run():
        stream, events = await workers.dispatcher.open(request, True, ""), []
        await asyncio.to_thread(eventually, lambda: stream.events and not engine.busy)
        assert len(stream.events) < 100
        monkeypatch.setattr(dispatcher, "MOST_UNREAD", 512)
        while not (events and events[-1].finish):
            events += await asyncio.wait_for(stream.take(), 30)
        return [event.token for event in events if event.token is not None]

    assert asyncio.run(run()) == expected(request)
