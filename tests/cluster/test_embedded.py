import importlib.util
import io
import py_compile
import subprocess
import sys

import pytest
from rich.console import Console

from moeray.cluster.embedded import environment, loading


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
