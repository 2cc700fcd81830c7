import io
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


@pytest.mark.parametrize("compiled", [False, True])
def test_workers_share_bytecode_if_the_installation_has_none(monkeypatch, tmp_path, compiled):
    monkeypatch.setattr(environment, "_ray_is_compiled", lambda: compiled)
    private = environment.private_environment(tmp_path, {"PYTHONDONTWRITEBYTECODE": "1"})
    subprocess.run([sys.executable, "-S", "-c", "import keyword"], env=private, check=True)
    assert any(tmp_path.rglob("keyword.*.pyc")) != compiled
