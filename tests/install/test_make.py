"""The command that `make run` gives."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.models import GRANITE


@pytest.mark.parametrize(
    ("given", "served"),
    [
        ([], [GRANITE, "--quantize", "q8"]),
        (["FLAGS=--port 8080"], [GRANITE, "--quantize", "q8", "--port", "8080"]),
        (["MODEL=my models/v3"], ["my models/v3"]),
        (["MODEL=v3", "FLAGS=--port 8080"], ["v3", "--port", "8080"]),
        ([f"MODEL={GRANITE}"], [GRANITE]),
    ],
)
def test_only_the_demo_is_packed(tmp_path, given, served):
    shutil.copy(Path(__file__).parents[2] / "Makefile", tmp_path)
    command = ["make", "--dry-run", "--old-file=.venv/installed", "run", *given]
    bare = {"PATH": os.environ["PATH"]}  # `make test` hands its own arguments down
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, check=True)
    assert shlex.split(done.stdout.decode()) == ["exec", ".venv/bin/moeray", "serve", *served]
