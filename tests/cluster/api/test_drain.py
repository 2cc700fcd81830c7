import socket

import pytest
from starlette.testclient import TestClient

from moeray.cluster.api.app import create_app
from moeray.cluster.api.http.access import Access
from moeray.cluster.api.http.drain import Door
from tests.cluster.scripted import CARD, ScriptedServer, eventually


@pytest.fixture
def served():
    with ScriptedServer(door=(door := Door())) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", server.http.base_url.port))
        client.settimeout(30)
        yield server, door, client


def head(path, body):
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    )


def test_a_request_that_is_still_being_sent_is_served_and_a_new_one_refused(served):
    server, door, client = served
    client.sendall(head("/v1/completions", body := b'{"prompt": "a"}'))
    eventually(lambda: door.inside == 1)
    door.closed = True
    for path in "/v1/completions", "/cache/warm", "/v1/messages":
        refusal = server.http.post(path, json={})
        assert refusal.status_code == 503 and "shutting down" in refusal.json()["error"]["message"]
    assert server.http.get("/metrics").status_code == 200
    client.sendall(body)
    assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    eventually(lambda: door.inside == 0)


def test_monitors_are_answered_to_the_end_below_a_route_prefix(scripted):
    door = Door()
    app = create_app(CARD, scripted, Access("k"), door=door)
    client, door.closed = TestClient(app, root_path="/llm", headers={"x-api-key": "k"}), True
    for path, status in ("health", 200), ("cluster", 200), ("metrics", 200), ("v1/models", 503):
        assert client.get(f"/llm/{path}").status_code == status


def test_a_reply_is_owed_until_a_slow_reader_has_it(served):
    server, door, client = served
    server.engine.say("hello world " * 20)
    body = b'{"prompt": "a", "max_tokens": 40, "logprobs": 5, "n": 4}'
    client.sendall(head("/v1/completions", body) + body)
    received = client.recv(1)
    eventually(lambda: door.inside == 0)
    assert server._server.has_unsent_bytes
    while b'"usage"' not in received:
        received += client.recv(1 << 16)
    eventually(lambda: not server._server.has_unsent_bytes)
