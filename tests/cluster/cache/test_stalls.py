"""A cache service that does not answer, and transfers whose clients stall."""

import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from moeray.cluster.api.http import download
from moeray.cluster.api.routes import cache as routes
from moeray.cluster.cache import disk as disk_module
from moeray.cluster.cache.catalog import Catalog
from moeray.cluster.cache.disk import Disk
from moeray.workers.engine.store.blocks import Block
from tests.cluster.cache.served import CachingServer
from tests.cluster.scripted import eventually
from tests.workers.engine.fakes import FakeModel

PROMPT = [0] * 130
WARM = b'{"prompt": %a}' % PROMPT
# The route, its body, and the call that gets no answer.
STUCK = [
    ("GET /cache", b"", "manage"),
    ("DELETE /cache?name=doc", b"", "manage"),
    ("POST /cache/pin?name=doc", b"", "manage"),
    ("POST /cache/warm?name=new", WARM, "manage"),
    ("GET /cache/export?name=doc", b"", "manage"),
    ("GET /cache/export?name=doc", b"", "load"),
]


@pytest.fixture
def server(tmp_path):
    with CachingServer(FakeModel(), tmp_path) as server:
        server.warm("doc", PROMPT).raise_for_status()
        server.exported = server.http.get("/cache/export?name=doc").content
        yield server


def sent(server, line, body=b"", missing=0):
    """A connection that has asked, and does not read."""
    client = socket.create_connection((server.http.base_url.host, server.http.base_url.port), 30)
    headers = f"Host: localhost\r\nContent-Length: {len(body) + missing}"
    client.sendall(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    return client


def test_routes_let_go_of_a_stuck_service_when_their_client_leaves(server, monkeypatch):
    monkeypatch.setattr(routes, "CALL_SECONDS", None)
    for line, body, method in STUCK:
        server.stuck = {method}
        with sent(server, line, body):
            eventually(lambda: server.waiting)
            assert server.ask(PROMPT)[1] == 128
        eventually(lambda: not server.waiting)


def test_routes_give_a_503_for_a_stuck_service(server, monkeypatch):
    monkeypatch.setattr(routes, "CALL_SECONDS", 0.05)
    for line, body, method in [*STUCK, ("PUT /cache/import", server.exported, "save")]:
        server.stuck = {method}
        reply = server.http.request(*line.split(), content=body)
        assert reply.status_code == 503 and "has not answered" in reply.text, line
    assert not server.waiting


def test_only_so_many_stalled_imports_hold_memory(server, monkeypatch):
    def another():
        return server.http.get("/cache/export?name=doc").status_code

    admitted = []
    monkeypatch.setattr(Catalog, "admit", lambda *_: admitted.append(1))
    with ExitStack() as clients:
        for _ in range(routes.MOST_TRANSFERS):
            clients.enter_context(sent(server, "PUT /cache/import", server.exported[:-1], 1))
        eventually(lambda: len(admitted) == routes.MOST_TRANSFERS)
        assert (another(), server.ask(PROMPT)[1], list(server.prefixes())) == (429, 128, ["doc"])
    eventually(lambda: another() == 200)


def test_an_export_that_is_not_read_loads_no_more_and_is_dropped(server, monkeypatch, caplog):
    loads, large = [], {"kv": np.zeros(32 << 20, np.uint8)}  # more than sockets buffer
    prefix = server.store.names.all()["doc"]
    server.store.names.write(prefix.model_copy(update={"block_bytes": 33 << 20}))
    monkeypatch.setattr(download, "UNREAD_SECONDS", 0.2)
    server.store.load = lambda keys: loads.append(keys) or [Block(keys[0], None, large)]
    with sent(server, "GET /cache/export?name=doc"):
        eventually(lambda: "stopped reading" in caplog.text)
    assert loads == [prefix.block_keys()[:1]]


def test_calls_to_a_stuck_disk_end_and_then_are_not_even_begun(monkeypatch):
    disk, released, begun = Disk(), threading.Event(), []
    monkeypatch.setattr(disk_module, "STUCK_SECONDS", 0.05)
    for _ in range(disk_module.THREADS):
        with pytest.raises(TimeoutError, match="has not answered"):
            disk.call(released.wait)
    eventually(lambda: disk._stuck_threads() == disk_module.THREADS)
    monkeypatch.setattr(disk_module, "wait", lambda *_: pytest.fail("It waited."))
    with pytest.raises(TimeoutError):
        disk.call(begun.append, 1)
    assert "has not answered" in disk.error
    released.set()
    monkeypatch.undo()
    eventually(lambda: not disk._began)
    assert (disk.call(len, begun), disk.error) == (0, None)
