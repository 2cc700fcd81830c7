import asyncio
import dataclasses
import socket
import threading

import pytest

from moeray.cluster.channels.link_client import LinkClient
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.channels.stream import Unavailable
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.messages import Event, Guidance, Image
from moeray.workers.errors import UserError
from tests.cluster.scripted import ScriptedEngine
from tests.workers.engine.fakes import FakeModel, expected, prompt_of, request_of


def silent_worker(coalesce):
    server = LinkServer("127.0.0.1", "attention-7", coalesce)
    engine = ScriptedEngine(server.emit)
    engine.script = []
    server.start(engine)
    return server, engine


async def batches(stream):
    found = [await stream.take()]
    while not found[-1][-1].finish:
        found.append(await stream.take())
    return [[event.token for event in batch] for batch in found]


def test_requests_that_share_a_link_get_their_own_tokens():
    server = LinkServer("127.0.0.1")
    server.start(engine := Engine(FakeModel(), server.emit))
    requests = [request_of(str(n), prompt_of(70, n), 20 + n) for n in range(6)]

    async def run():
        link = await LinkClient.connect(server.address)
        streams = [await link.open(request, live=n % 2) for n, request in enumerate(requests)]
        with pytest.raises(UserError, match="empty"):
            await link.open(request_of("bad", []), live=True)
        for request, stream in zip(requests, streams, strict=True):
            assert [t for batch in await batches(stream) for t in batch] == expected(request)
        assert not link.streams

    asyncio.run(run())
    engine.close()


@pytest.mark.parametrize(
    ("live", "coalesce", "sizes"),
    [(True, 0, [1, 1, 1, 1]), (True, 1e12, [1, 3]), (False, 0, [1, 3])],
)
def test_only_the_first_and_last_tokens_are_always_sent_at_once(live, coalesce, sizes):
    server, _ = silent_worker(coalesce)

    async def run():
        link = await LinkClient.connect(server.address)
        seen, deliver = [], link._deliver
        link._deliver = lambda events: (seen.append(len(events)), deliver(events))
        stream = await link.open(request_of("a", [1]), live)
        for finish in (None, None, None, "length"):
            server.emit([Event("a", 5, finish)])
        await batches(stream)
        return list(seen)

    assert asyncio.run(run()) == sizes


def test_progress_is_not_held_back_and_neither_is_the_first_token_after_it():
    server, _ = silent_worker(1e12)

    async def run():
        link = await LinkClient.connect(server.address)
        stream = await link.open(request_of("a", [1]), live=False)
        assert stream.worker == "attention-7"
        for event in (Event("a", computed=64), Event("a", computed=128), Event("a", 5)):
            server.emit([event])
            [arrived] = await asyncio.wait_for(stream.take(), 30)
            assert (arrived.computed, arrived.token) == (event.computed, event.token)

    asyncio.run(run())


def test_pixels_cross_only_when_the_worker_asks_for_them():
    server, engine = silent_worker(0)
    screenshots = [Image(n, 1, 1, 1920, 1088, bytes([n]) * 1920 * 1088 * 3) for n in range(20)]

    async def run():
        link = await LinkClient.connect(server.address)
        stream = await link.open(request_of("a", [1] * 20, images=screenshots), live=True)
        arrived = engine.requests.get(timeout=30).images
        assert list(arrived) == [dataclasses.replace(each, pixels=b"") for each in screenshots]
        assert await asyncio.wrap_future(server.pixels("a", arrived[7])) == screenshots[7].pixels
        stream.close()
        assert not link._pixels

    asyncio.run(run())


def test_a_lost_link_ends_its_requests_on_both_sides():
    server, engine = silent_worker(0)

    async def run():
        link = await LinkClient.connect(server.address)
        stream = await link.open(request_of("a", [1]), live=True)
        link._transport.abort()
        return await stream.take()

    assert [event.finish for event in asyncio.run(run())] == ["unavailable"]
    assert engine.cancelled.get(timeout=30) == "a"


def test_a_wrong_secret_gets_nothing_done():
    server, engine = silent_worker(0)

    async def run():
        link = await LinkClient.connect(dataclasses.replace(server.address, secret=bytes(32)))
        await link.open(request_of("a", [1]), live=True)

    with pytest.raises(Unavailable):
        asyncio.run(run())
    assert engine.requests.empty()


def test_the_secret_is_never_sent(monkeypatch):
    sent, real = [], socket.socket.sendall
    monkeypatch.setattr(
        socket.socket, "sendall", lambda s, data: sent.append(data) or real(s, data)
    )
    server, _ = silent_worker(0)
    asyncio.run(LinkClient.connect(server.address))
    assert len(sent) == 3 and not any(server.address.secret in data for data in sent)


def test_a_grammar_that_is_slow_to_compile_holds_up_no_other_request(monkeypatch):
    (server, engine), compiled = silent_worker(0), threading.Event()
    real, begun = engine.submit, threading.Event()

    def submit(request):
        if request.guidance:
            begun.set()
            compiled.wait(30)
        real(request)

    monkeypatch.setattr(engine, "submit", submit)

    async def run():
        link = await LinkClient.connect(server.address)
        slow = asyncio.create_task(link.open(request_of("a", [1], guidance=Guidance("g")), True))
        await asyncio.to_thread(begun.wait, 30)
        await link.open(request_of("b", [1]), live=True)
        assert not slow.done()
        slow.cancel()
        await link.open(request_of("c", [1]), live=True)
        compiled.set()
        assert await asyncio.to_thread(engine.cancelled.get, timeout=30) == "a"

    asyncio.run(run())
