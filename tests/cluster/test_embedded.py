import importlib.util
import io
import os
import py_compile
import subprocess
import sys

import pytest
from rich.console import Console

from moeray.cluster.embedded import environment, fork_server, loading


@pytest.mark.parametrize(
    ("terminal", "said"), [(False, "Loading: 20%, 0:01:20 left\n"), (True, "0:01:20 left")]
)
def test_the_load_shows_the_time_left(monkeypatch, terminal, said):
    monkeypatch.setattr(loading, "LINE_SECONDS", 0)
    out, now = io.StringIO(), 0
    console = Console(file=out, force_terminal=terminal, color_system=None, get_time=lambda: now)
    with loading.Loading(100, console) as bar:
        for now in 10, 20:
            bar.show(now)
    assert said in out.getvalue()


@pytest.mark.parametrize(
    ("compiled", "forbidden", "beside_ray", "shared"),
    [(False, "1", False, True), (False, "", True, False), (True, "1", True, False)],
)
def test_bytecode_is_temporary_only_if_the_installation_cannot_keep_it(
    monkeypatch, tmp_path, compiled, forbidden, beside_ray, shared
):
    source, folder = tmp_path / "ray.py", tmp_path / "private"
    source.touch()
    folder.mkdir()
    if compiled:
        py_compile.compile(source)
    spec = importlib.util.spec_from_file_location("ray", source)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: spec)
    private = environment.private_environment(folder, {"PYTHONDONTWRITEBYTECODE": forbidden})
    command = [sys.executable, "-S", "-c", "import ray"]
    subprocess.run(command, env=private, cwd=tmp_path, check=True)
    assert (tmp_path / "__pycache__").exists() == beside_ray
    assert any(folder.rglob("ray.*.pyc")) == shared


def test_workers_are_forked_with_their_own_arguments_or_started_anew(tmp_path):
    (script := tmp_path / "worker.py").write_text(
        "import os, sys; print('colorsys' in sys.modules, sys.argv[1], os.environ['OWN'])"
    )
    caller = (
        "import colorsys, os, subprocess, sys\n"
        "from moeray.cluster.embedded import fork_server\n"
        "fork_server.start('forks')\n"
        f"command = [sys.executable, fork_server.__file__, {str(script)!r}, 'first']\n"
        "subprocess.run(command, env=os.environ | {'OWN': 'a'})\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", caller], cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == "True first a\n"
        assert process.communicate("\n", timeout=30)[0] == ""  # so the server has ended too
    own = os.environ | {fork_server.ADDRESS_VARIABLE: "forks", "OWN": "b"}
    command = [sys.executable, fork_server.__file__, script, "second"]
    assert subprocess.check_output(command, cwd=tmp_path, env=own) == b"False second b\n"


def test_the_help_needs_no_kernels():
    heavy = "{'numpy', 'ray'} & sys.modules.keys()"
    command = [sys.executable, "-c", f"import sys, moeray.cluster.cli; sys.exit({heavy} or 0)"]
    subprocess.run(command, check=True)
