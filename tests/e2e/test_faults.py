"""Workers that are killed or frozen in mid-stream. Each test leaves the server whole."""

import os
import signal

import openai
import pytest

from tests.cluster.scripted import eventually
from tests.e2e.disturbance import reply
from tests.e2e.server import Server

pytestmark = pytest.mark.slow

TOKENS = 1000


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(
        models.gguf("v3", type="Q4_K"), tmp_path_factory.mktemp("faults"), "--deterministic"
    ) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def expected(server):
    return reply(server, TOKENS)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("name", ["expert-0", "attention-0", "cache"])
def test_the_stream_completes_unchanged_and_only_that_worker_restarts(
    server, expected, name, number
):
    before = {name: worker["pid"] for name, worker in server.workers().items()}

    def strike():
        os.kill(before[name], number)
        health = eventually(lambda: (h := server.http.get("/health")).json()["degraded"] and h)
        assert health.status_code == (200 if name == "cache" else 503)
        assert [worker["name"] for worker in health.json()["degraded"]] == [name]

    assert reply(server, TOKENS, strike) == expected
    server.recover_from(before[name])
    assert [n for n, worker in server.workers().items() if worker["pid"] != before[n]] == [name]
    assert server.http.get("/health").json()["status"] == "ok"


def test_sigterm_refuses_new_requests_and_lets_a_stream_finish(server, expected):
    def terminate():
        expert = server.workers()["expert-0"]["pid"]
        os.kill(expert, signal.SIGSTOP)  # so that the stream cannot end too soon
        server.process.terminate()
        eventually(lambda: "draining" in server.http.get("/health").text)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete([5])
        os.kill(expert, signal.SIGCONT)

    assert reply(server, TOKENS, terminate) == expected
    assert server.process.wait(60) == 0


def test_a_worker_that_cannot_come_back_ends_the_stream_with_the_cause(models, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(models.gguf("v3", type="Q4_K").read_bytes())
    with Server(model, tmp_path, "--recovery-timeout", 3) as server:
        server.ready()
        model.unlink()
        with pytest.raises(openai.APIError, match="expert workers are not answering"):
            reply(server, 4000, lambda: server.kill("expert-0"))
        assert server.http.get("/health").status_code == 503
