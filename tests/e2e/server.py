"""`moeray serve` as a user runs it."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.scripted import eventually, openai_client

COMMAND = [sys.executable, "-m", "moeray.cluster.cli"]
KEY = "sesame"
NAME = "test"
PATIENCE = 300


def free_port():
    """Below the ports that the kernel hands out, one of which Ray would now and then take first."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def moeray(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def one_message(*args, **options):
    """What a command that must fail says."""
    done = moeray(*args, **options)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [message] = done.stderr.splitlines()
    return message


class Service:
    """A running server, as its clients and operators reach it."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers={"x-api-key": KEY}, trust_env=False)
        self.client = openai_client(self.url, KEY)

    def workers(self):
        with contextlib.suppress(httpx.TransportError):
            return {w["name"]: w for w in self.http.get("/cluster").json()["workers"]}
        return {}

    def metric(self, name):
        """Summed over the workers."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for f in families for s in f.samples if s.name == f"moeray_{name}")

    def complete(self, prompt, max_tokens=1, **fields):
        extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
        return self.client.completions.create(
            model=NAME,
            prompt=prompt,
            max_tokens=max_tokens,
            extra_body=extra,
            **{"temperature": 0} | fields,
        )

    def kill(self, name):
        pid = self.workers()[name]["pid"]
        os.kill(pid, signal.SIGKILL)
        return pid

    def recover_from(self, dead_pid):
        def whole():
            workers = self.workers().values()
            return workers and all(w["state"] == "ready" and w["pid"] != dead_pid for w in workers)

        eventually(whole, PATIENCE)


class Server(Service):
    """Its launcher gives Ray a private home and the switches that keep it from calling out."""

    def __init__(self, model, folder, *flags):
        super().__init__(free_port())
        self.temp = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for sockets' sake
        self._log = folder / "server.log"
        fixed = ["--port", self.port, "--served-model-name", NAME, "--cache-dir", folder / "cache"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *map(str, [model, *fixed, *flags])],
                stdout=log,
                stderr=log,
                env=os.environ
                | {"TMPDIR": str(self.temp), "MOERAY_API_KEY": KEY, "XDG_STATE_HOME": str(folder)},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE)
        self.temp.rmdir()

    @property
    def output(self):
        return self._log.read_text()

    def ready(self):
        eventually(lambda: "Serving" in self.output or self.process.poll() is not None, PATIENCE)
        assert self.process.poll() is None, self.output
        return self

    def processes(self):
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def stop(self, number):
        """Send a signal, check that nothing is left, and return the exit status."""
        processes, shared = self.processes(), set()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                shared |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")}
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE)
        if number == signal.SIGKILL:  # then Ray's head does the cleaning
            eventually(lambda: not any(map(_alive, processes)))
        assert not any(map(_alive, processes))
        assert not list(self.temp.iterdir())
        assert not any(map(os.path.exists, shared))
        assert "Traceback" not in self.output
        socket.create_server(("127.0.0.1", self.port)).close()
        return status


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
