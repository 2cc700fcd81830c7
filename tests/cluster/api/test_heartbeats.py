"""A stream is never silent for long, to a reader that ignores SSE comments."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from moeray.cluster.api.generation.writer import Writer
from moeray.cluster.api.http import replies
from moeray.workers.engine.messages import Event
from tests.cluster.api.cards import qwen_call
from tests.cluster.api.clients import Reply
from tests.cluster.scripted import ScriptedServer, eventually

HI = [{"role": "user", "content": "hello"}]
BODIES = {
    "/v1/completions": {"prompt": "hello world"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": HI},
    "/v1/messages": {"messages": HI},
}


@pytest.fixture
def server(thinker, monkeypatch):
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 0.01)
    return thinker


def progress_of(response):
    events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
    return (event["prompt_progress"] for event in events if "prompt_progress" in event)


@pytest.mark.parametrize("path", BODIES)
def test_heartbeats_carry_the_prefills_progress(server, path):
    server.engine.script = []
    with server.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        request, beats = server.engine.requests.get(timeout=30), progress_of(response)
        first = {"total": len(request.prompt), "cache": 1, "processed": 2}
        assert first in beats and list(islice(beats, 3)) == [first] * 3  # during one slow chunk
        server.engine.emit([Event(request.id, cached_tokens=1, computed=3)])
        assert first | {"processed": 3} in beats
        for monitor in ("/health", "/metrics", "/v1/models"):
            assert server.http.get(monitor).status_code == 200
    assert server.engine.cancelled.get(timeout=30) == request.id


@pytest.mark.parametrize("path", BODIES)
def test_heartbeats_flow_in_the_queue(server, path, monkeypatch):
    monkeypatch.setattr(server.engine, "submit", lambda _: None)
    with server.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        assert [beat["processed"] for beat in islice(progress_of(response), 3)] == [0] * 3


def test_a_client_can_ask_for_progress_sooner_than_the_heartbeat(monkeypatch):
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 3600)
    body = {"messages": HI, "stream": True, "return_progress": True}
    with ScriptedServer() as server:
        server.engine.script = []
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert any(beat["processed"] == 2 for beat in progress_of(response))


@pytest.mark.parametrize("asked", [False, True])
def test_timings_come_with_every_token_on_request(scripted, asked):
    body = {"prompt": "a", "stream": True, "timings_per_token": asked}
    lines = scripted.http.post("/v1/completions", json=body).text.splitlines()
    *early, last = ["timings" in json.loads(line[6:]) for line in lines if "choices" in line]
    assert last and set(early) == {asked}


def test_a_held_back_call_has_heartbeats_that_the_clients_accept(server, api, monkeypatch):
    """The model goes on only after two more heartbeats, before each of its last tokens."""
    server.engine.say(f"a</think>b{qwen_call('weather', '{}')}")
    script, beats = server.engine.script, []
    server.engine.script = script[:-4]
    monkeypatch.setattr(Writer, "_progress", lambda _: beats.append(1) or {})

    def finish():
        request = server.engine.requests.get(timeout=30)
        for token in script[-4:]:
            seen = len(beats)
            eventually(lambda seen=seen: len(beats) > seen + 1)
            server.engine.emit([Event(request.id, token, "stop" if token == script[-1] else None)])

    with ThreadPoolExecutor() as pool:
        finishing = pool.submit(finish)
        assert api(server, stream=True).ask() == Reply("a", "b", [("weather", {})])
        finishing.result()
