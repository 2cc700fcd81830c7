"""When something dies, the operator can see why."""

import os
import signal
import socket
from pathlib import Path

import pytest

from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, PATIENCE, Server

pytestmark = pytest.mark.slow


def test_deaths_and_warnings_reach_the_terminal_and_cluster(models, tmp_path):
    deaths = {
        "expert-0": signal.SIGSEGV,
        "attention-0": signal.SIGABRT,
        "cache": signal.SIGTERM,
        "router": signal.SIGKILL,
    }
    with Server(models.gguf("v2"), tmp_path, "--expert-workers", 1) as server:
        assert not any(w["last_exit"] or w["warnings"] for w in server.ready().workers().values())
        for name, number in deaths.items():
            os.kill(pid := server.workers()[name]["pid"], number)
            server.recover_from(pid)
            cause = server.workers()[name]["last_exit"]
            assert f"Process {pid} " in cause and number.name in cause
            assert f"{name}: Restarting. {cause}" in server.output
        assert "SIGSEGV" in server.workers()["expert-0"]["last_exit"]
        assert server.http.get("/health").json()["status"] == "ok"

        server.complete(prompt := list(range(5, 300)))
        eventually(lambda: server.metric("cache_blocks") == 4)
        for block in tmp_path.glob("cache/blocks-1/*/*"):
            block.write_bytes(block.read_bytes()[:-9] + bytes(9))
        server.recover_from(server.kill("attention-0"))
        server.complete(prompt)
        [warning, *_] = eventually(
            lambda: [w for w in server.workers()["attention-0"]["warnings"] if "unusable" in w]
        )
        assert warning in server.output


def test_the_logs_outlive_a_crash_of_ray(models, tmp_path):
    with Server(models.gguf("v2"), tmp_path, "--expert-workers", 0) as server:
        next(p for p in server.ready().processes() if p.name() == "gcs_server").kill()
        assert server.process.wait(PATIENCE) == 1
        last = server.output.splitlines()[-1]
    assert "its gcs_server process was killed by SIGKILL" in last
    logs = {path.name: path.read_bytes() for path in Path(last.rpartition(" ")[2]).iterdir()}
    assert {"head.log", "raylet.out", "gcs_server.out"} <= logs.keys()
    assert not any(KEY.encode() in log for log in logs.values())


def test_a_router_that_cannot_start_says_why(models, tmp_path):
    with Server(models.gguf("v2"), tmp_path, "--expert-workers", 0) as server:
        eventually(lambda: "attention-0" in server.output, PATIENCE)
        with socket.create_server(("127.0.0.1", server.port)):
            assert server.process.wait(PATIENCE) == 1
        assert "is already in use" in server.output.splitlines()[-1]
