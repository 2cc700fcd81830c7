"""Running any OpenAI-compatible server from its command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.e2e.server import free_port


def answers(url: str, prompt: Sequence[int] | str = (5, 6)) -> bool:
    body = {"prompt": prompt, "max_tokens": 1}
    with suppress(httpx.TransportError):
        options = {"timeout": None, "trust_env": False, "verify": False}
        return httpx.post(f"{url}/v1/completions", json=body, **options).is_success
    return False


@contextmanager
def launched(command: list[str], prompt: Sequence[int] | str = (5, 6)) -> Iterator[str]:
    """Gives the URL once the server has made a token, and ends the server with SIGTERM."""
    port = free_port()
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    path = (
        f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # this checkout's moeray
    )
    environment = os.environ | {"PATH": path}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, *address], stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            while not answers(url, prompt):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()
