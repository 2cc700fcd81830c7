"""The product as users install it. Slow, so `make test-install` runs it, and `make test` not."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.e2e import server
from tests.e2e.checks import assert_serves_right

ROOT = Path(__file__).parents[2]


def wheel(folder):
    """Built from the source archive, so that this checks that too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    """Of the last commit."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_serves_outside_the_checkout(models, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("CMAKE_ARGS", "-DMOERAY_ISAS=portable")  # `make test` builds the others
    venv.create("venv", with_pip=True)
    bin = tmp_path / "venv/bin"
    install = [bin / "pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, source(tmp_path)], check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    monkeypatch.setattr(server, "COMMAND", [bin / "moeray"])
    with server.Server(models.gguf("v3"), tmp_path) as running:
        assert_serves_right(running.ready(), models.reference("v3"))
        reply = running.client.chat.completions.create(
            model=server.NAME, messages=[{"role": "user", "content": "Hello"}], max_tokens=4
        )
        assert reply.usage.completion_tokens > 0
