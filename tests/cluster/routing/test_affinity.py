import pytest

from moeray.cluster.routing import affinity
from moeray.cluster.routing.affinity import Affinity
from moeray.workers.engine.messages import Image
from tests.cluster.scripted import ScriptedServer
from tests.workers.engine.fakes import prompt_of, request_of

SYSTEM = prompt_of(1000)
A_IS_BUSY = {"a": 5, "b": 0}


def send(router, prompt, loads, session="", **fields):
    trace = router.trace(request_of("", prompt, **fields), session)
    worker = router.rank(trace, loads)[0]
    router.note(trace, worker)
    return worker


def test_a_key_outweighs_the_prefix_and_the_load():
    router = Affinity()
    assert send(router, SYSTEM, {"a": 0, "b": 1}, "one") == "a"
    assert send(router, prompt_of(500, seed=1), {"b": 0}) == "b"
    assert send(router, prompt_of(600, seed=1), A_IS_BUSY, "one") == "a"


def test_a_conversation_follows_its_prefix_and_a_new_one_the_load():
    router, first = Affinity(), SYSTEM + prompt_of(100, seed=1)
    assert send(router, first, {"a": 0, "b": 0}) == "a"
    assert send(router, SYSTEM + prompt_of(100, seed=2), {"b": 0, "a": 0}) == "a"
    assert send(router, SYSTEM + prompt_of(100, seed=3), A_IS_BUSY) == "b"
    assert send(router, first + prompt_of(100), A_IS_BUSY) == "a"
    assert send(router, first + prompt_of(300), A_IS_BUSY, cache_salt="other") == "b"


def test_two_pictures_of_one_size_are_two_conversations():
    router, prompt = Affinity(), SYSTEM + [7] * 256
    first, second = ([Image(1000, 16, 16, 1, 1, pixel)] for pixel in (b"abc", b"abd"))
    assert send(router, prompt, {"a": 0, "b": 0}, images=first) == "a"
    assert send(router, prompt + prompt_of(100), A_IS_BUSY, images=second) == "b"
    assert send(router, prompt + prompt_of(100), A_IS_BUSY, images=first) == "a"


def test_short_questions_after_one_system_prompt_spread_out():
    router, loads = Affinity(), {"a": 0, "b": 0}
    for question in range(8):
        loads[send(router, [*SYSTEM, question], loads)] += 1
    assert loads == {"a": 4, "b": 4}


def test_a_conversation_that_had_to_move_stays_where_it_went():
    router = Affinity()
    assert [send(router, SYSTEM, loads, "k") for loads in ({"a": 0}, {"b": 0})] == ["a", "b"]
    assert send(router, SYSTEM, {"a": 0, "b": 3}, "k") == "b"


def test_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED", 3)
    router = Affinity()
    for key in "wxyz":
        send(router, [1], {"a": 0}, key)
    assert [send(router, [1], A_IS_BUSY, key) for key in "zw"] == ["a", "b"]


@pytest.mark.parametrize(
    "clients",
    [
        [({"x-claude-code-session-id": "s", "x-claude-code-agent-id": id}, {}) for id in "12"],
        [({"session-id": "s", "thread-id": id}, {"prompt_cache_key": "s"}) for id in "12"],
        [({"X-Session-Id": id}, {}) for id in "12"],
        [({"x-session-affinity": id}, {}) for id in "12"],
        [({}, {"prompt_cache_key": id}) for id in "12"],
    ],
)
def test_each_agents_key_tells_its_conversations_apart(clients):
    def session(headers, fields):
        server.http.post("/v1/completions", json={"prompt": "hi", **fields}, headers=headers)
        return server.session

    with ScriptedServer() as server:
        first, second, again = (session(*client) for client in [*clients, clients[0]])
        assert first == again != second and session({}, {}) == ""
