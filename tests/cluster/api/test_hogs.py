"""What one client can make the router hold or do is bounded."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from moeray.cluster import offload
from moeray.cluster.api.generation import generation, generator
from moeray.cluster.api.http import bodies, server
from moeray.cluster.api.requests import validation
from moeray.workers.engine.messages import Event, QueueFull
from tests.cluster.api.test_bad_requests import GOOD, TEXT, refusal
from tests.cluster.scripted import ScriptedServer, eventually


def connected(scripted, data):
    client = socket.create_connection(("127.0.0.1", scripted.http.base_url.port), 30)
    client.sendall(data)
    return client


def request(body, missing=0, headers=""):
    head = f"Host: localhost\r\n{headers}Content-Length: {len(body) + missing}"
    return f"POST {TEXT} HTTP/1.1\r\n{head}\r\n\r\n".encode() + body


def status(client):
    return int(client.recv(12, socket.MSG_WAITALL)[9:] or 0)


def is_dropped(client):
    try:
        return status(client) in (0, 400)
    except ConnectionResetError:
        return True


def test_javas_offer_of_h2c_keeps_its_body(scripted):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    data = request(json.dumps(GOOD[TEXT]).encode(), headers=offer)
    with connected(scripted, data[:-5]) as client:
        client.sendall(data[-5:])
        assert status(client) == 200


def test_half_a_header_or_an_endless_one_is_dropped(scripted, monkeypatch):
    with connected(scripted, b"GET / HTTP/1.1\r\nA: " + b"a" * 2 * server.HEADER_BYTES) as client:
        assert is_dropped(client)
    monkeypatch.setattr(server, "HEADER_SECONDS", 0.05)
    with connected(scripted, b"GET / HTTP/1.1\r\nHo") as client:
        assert is_dropped(client)


def test_the_stalest_idle_connection_gives_way(monkeypatch):
    monkeypatch.setattr(server, "MOST_WAITING", 4)
    monkeypatch.setattr(server, "HEADER_SECONDS", 600)
    with ScriptedServer() as scripted, ExitStack() as stack:
        first, *_ = [stack.enter_context(connected(scripted, b"")) for _ in range(8)]
        assert is_dropped(first) and scripted.http.get("/health").is_success


def test_a_silent_upload_gets_a_408(scripted, monkeypatch):
    monkeypatch.setattr(bodies, "SILENT_SECONDS", 0.05)
    with connected(scripted, request(b"{", missing=1)) as client:
        assert status(client) == 408


def test_the_largest_unfinished_body_gives_way_to_a_small_one(monkeypatch):
    for name, value in {"HELD_BYTES": 1000, "HELD_BODIES": 0, "MEDIA_BYTES": 0}.items():
        monkeypatch.setattr(bodies, name, value)
    with ScriptedServer() as scripted, connected(scripted, request(b" " * 995, 1)) as hog:
        scripted.http.get("/health")
        assert scripted.http.post(TEXT, json=GOOD[TEXT]).is_success
        assert status(hog) == 429


def test_long_work_lets_short_work_pass_and_ends_when_its_client_leaves():
    ended = threading.Event()

    def endless():
        try:
            while True:
                offload.checkpoint()
        finally:
            ended.set()

    async def run():
        hogs = [asyncio.create_task(offload.offload(endless)) for _ in range(40)]
        await asyncio.sleep(0.1)
        assert await offload.offload(sum, [1, 2]) == 3 and not ended.is_set()
        for hog in hogs:
            hog.cancel()

    asyncio.run(run())
    assert ended.wait(30)
    eventually(lambda: not offload._Work._long)


def test_only_some_choices_run_at_once_and_the_rest_follow(scripted):
    scripted.engine.script = []
    with scripted.http.stream("POST", TEXT, json=GOOD[TEXT] | {"n": 128, "stream": True}):
        started = [scripted.engine.requests.get() for _ in range(generation.CHOICES_AT_ONCE)]
        assert scripted.engine.requests.empty() and len({r.group for r in started}) == 1
        scripted.engine._open.remove(started[0].id)
        scripted.engine.emit([Event(started[0].id, finish="length")])
        assert scripted.engine.requests.get(timeout=30).id not in [r.id for r in started]
    eventually(lambda: scripted.engine.cancelled.qsize() == generation.CHOICES_AT_ONCE)


def test_a_further_choice_waits_for_room(scripted, monkeypatch):
    real, refused = scripted.engine.submit, set()

    def submit(request):
        if not request.id.endswith("-0") and request.id not in refused:
            refused.add(request.id)
            raise QueueFull
        real(request)

    monkeypatch.setattr(scripted.engine, "submit", submit)
    choices = scripted.http.post(TEXT, json=GOOD[TEXT] | {"n": 3}).json()["choices"]
    assert [choice["text"] for choice in choices] == ["hello world"] * 3 and len(refused) == 2


def test_a_prompt_is_scored_once_for_all_its_choices(scripted, monkeypatch):
    body = {"prompt": [5] * 9, "echo": True, "logprobs": 2, "n": 3}
    first, *others = scripted.http.post(TEXT, json=body).json()["choices"]
    assert [scripted.engine.requests.get().scores_prompt for _ in range(3)] == [True, False, False]
    assert all(other["logprobs"] == first["logprobs"] for other in others)
    monkeypatch.setattr(generator, "MOST_SCORES", 26)
    assert "Lower logprobs" in refusal(scripted.http.post(TEXT, json=body))


@pytest.mark.parametrize(("stream", "code"), [(False, 400), (True, 200)])
def test_only_a_stream_may_be_of_any_size(scripted, monkeypatch, stream, code):
    monkeypatch.setattr(generation, "MOST_HELD", 1)
    assert scripted.http.post(TEXT, json=GOOD[TEXT] | {"stream": stream}).status_code == code


def test_shorter_work_that_keeps_coming_does_not_starve_longer_work():
    def spin(turns):
        for _ in range(turns):
            offload._current.get().take_turn()
            time.sleep(0.001)

    async def hog():
        while True:
            await offload.offload(spin, 20, expected=0.1)

    async def run():
        hogs = [asyncio.create_task(hog()) for _ in range(4)]
        await asyncio.sleep(0.05)
        await asyncio.wait_for(offload.offload(spin, 50, expected=1), 30)
        assert not any(hog.done() for hog in hogs)

    asyncio.run(run())


@pytest.mark.parametrize("field", ["samplers", "logit_bias"])
def test_a_long_list_of_faults_is_not_gone_through(scripted, monkeypatch, field):
    seen, real = [], validation._complaint
    monkeypatch.setattr(validation, "_complaint", lambda *args: seen.append(1) or real(*args))
    value = [1] * 5000 if field == "samplers" else dict.fromkeys(map(str, range(5000)), "x")
    assert field in refusal(scripted.http.post(TEXT, json=GOOD[TEXT] | {field: value}))
    assert len(seen) == 1


def test_base64_in_a_text_counts_as_text(scripted):
    prompt = ";base64," + "Ab1/" * (1 << 20)
    assert "far more" in refusal(scripted.http.post("/tokenize", json={"prompt": prompt}))
