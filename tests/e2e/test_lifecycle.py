"""Other arrangements of the workers, and other ways for a server to end."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pytest

from moeray.cluster.embedded.environment import private_environment
from tests.cluster.scripted import eventually
from tests.e2e.checks import assert_serves_right
from tests.e2e.disturbance import reply
from tests.e2e.server import NAME, PATIENCE, Server, free_port

pytestmark = pytest.mark.slow


def test_experts_in_process_and_a_killed_launcher(models, tmp_path):
    (template := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n")
    flags = ["--expert-workers", 0, "--cache-size", 0, "--isa", "portable"]
    with Server(models.gguf("v3"), tmp_path, *flags, "--chat-template", template) as server:
        assert set(server.ready().workers()) == {"router", "attention-0"}
        assert server.workers()["attention-0"]["isa"] == "portable"
        assert_serves_right(server, models.reference("v3"))
        assert server.metric("expert_read_bytes_total") > server.metric("expert_seconds_total") > 0
        messages = [{"role": "user", "content": "hello"}]
        said = server.client.chat.completions.create(model=NAME, messages=messages, max_tokens=1)
        assert said.usage.prompt_tokens == 1
        server.stop(signal.SIGKILL)


def test_object_refs_alone_and_a_dead_raylet(models, tmp_path):
    with Server(models.folder("v2"), tmp_path, "--transport", "object-ref") as server:
        assert_serves_right(server.ready(), models.reference("v2"))
        assert server.metric("object_ref_calls_total") > server.metric("mailbox_calls_total") == 0
        waited, steps = map(server.metric, ["expert_wait_seconds_total", "step_seconds_total"])
        assert 0 < server.metric("transport_seconds_total") < waited < steps
        server.recover_from(server.kill("expert-0"))
        assert_serves_right(server, models.reference("v2"), seed=1)
        next(process for process in server.processes() if process.name() == "raylet").kill()
        assert server.stop(0) == 1
        last = server.output.splitlines()[-1]
        assert last.startswith("moeray: Ray has stopped: its raylet process was killed by SIGKILL")


def test_two_attention_workers_share_the_experts(models, tmp_path):
    flags = "--attention-workers", 2, "--speculate", "off"
    with Server(models.folder("k2"), tmp_path, *flags) as server:
        alone = server.ready().complete([5, 6], 500).choices[0].text
        streams = [server.complete([5, 6], 500, stream=True) for _ in range(2)]
        for stream in streams:
            assert "".join(chunk.choices[0].text for chunk in stream) == alone
        counts = [
            line
            for line in server.http.get("/metrics").text.splitlines()
            if line.startswith("moeray_generation_tokens_total")
        ]
        assert [float(line.split()[-1]) for line in counts] == [1000, 500]
        with pytest.raises(openai.APIError, match="shutting down"):  # and not moved to the other
            reply(server, 4000, lambda: server.process.send_signal(signal.SIGINT))


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "ray"), (signal.SIGTERM, "load")])
def test_a_signal_during_the_start_leaves_nothing(models, tmp_path, number, moment):
    moments = {
        "ray": lambda: any(process.name() == "raylet" for process in server.processes()),
        "load": lambda: any(w["state"] == "loading" for w in server.workers().values()),
    }
    (model := tmp_path / "model.gguf").write_bytes(models.gguf("v2").read_bytes())
    with Server(model, tmp_path) as server:
        eventually(lambda: "attention-0" in server.output, PATIENCE)
        model.unlink()
        os.mkfifo(model)  # on which the load hangs
        eventually(moments[moment], PATIENCE)
        assert server.stop(number) == 0
        assert "Serving" not in server.output


def test_a_worker_that_cannot_load_ends_the_start(models, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(models.gguf("v2").read_bytes())
    with Server(model, tmp_path) as server:
        eventually(lambda: "attention-0" in server.output, PATIENCE)
        model.unlink()
        assert server.stop(0) == 1
        assert "could not start" in server.output and "model.gguf" in server.output


def test_the_application_runs_behind_serves_proxy(models, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        done = subprocess.run(
            [sys.executable, "-m", "tests.e2e.behind_proxy", models.folder("v2"), str(free_port())],
            env=private_environment(Path(home), os.environ | {"XDG_CACHE_HOME": str(tmp_path)}),
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    assert done.stdout.splitlines()[-1:] == ["5 5"], done.stderr
