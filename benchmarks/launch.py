"""Running any OpenAI-compatible server from its command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import httpx

from tests.e2e.server import NAME, Service, free_port

Command = Sequence[object]


def answers(server: Service, prompt: Sequence[int] | str) -> bool:
    body = {"prompt": prompt, "max_tokens": 1}
    with suppress(httpx.TransportError):
        return server.http.post("/v1/completions", json=body, timeout=None).is_success
    return False


@contextmanager
def launched(command: Command, prompt: Sequence[int] | str = (5, 6)) -> Iterator[Service]:
    """Gives the server once it has made a token, and ends it with SIGTERM."""
    server = Service(free_port())
    words = map(str, [*command, "--host", "127.0.0.1", "--port", server.port])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # finds this checkout's moeray
    environment = os.environ | {"PATH": path, "MOERAY_API_KEY": ""}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*words], stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not answers(server, prompt):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def serve(model: object, *flags: object) -> AbstractContextManager[Service]:
    """moeray, by default without drafts: random weights repeat themselves, a false gain."""
    own = "--served-model-name", NAME, "--speculate", "off"
    return launched(["moeray", "serve", model, *own, *flags])
