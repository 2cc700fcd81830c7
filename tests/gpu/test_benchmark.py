"""`python -m benchmarks.gpu`, as far as it goes without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.suites import SELECTIONS
from benchmarks.gpu.targets import TARGETS, verdict

# A rented GPU host has torch and transformers, but nothing for serving.
ABSENT = ["ray", "fastapi", "starlette", "uvicorn", "openai", "anthropic"]
COLLECT = f"""
import sys
sys.modules |= dict.fromkeys({ABSENT})
import pytest, benchmarks.gpu.parts
sys.exit(pytest.main(["-q", "--collect-only", *sys.argv[1:]]))
"""


def test_it_starts_without_ray_and_selects_the_newer_families():
    selection = [*SELECTIONS["cpu tests"], *SELECTIONS["families"]]  # which imports them all
    done = subprocess.run(
        [sys.executable, "-c", COLLECT, *selection],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for family in ("v3", "qwen3.5", "flash-next", "gpt-oss", "v4", "v4.1", "glm-5.3"):
        assert f"[{family}]\n" in done.stdout


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Each part that is named meets its target or not. Returns whether it failed, and the file."""

    def call(machine="A card", **parts):
        def run(_, name, *__):
            return [machine if name == "machine" else verdict(name, parts[name], "Why.")], "Done"

        monkeypatch.setattr(command, "run", run)
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "report.md"), "--only", *parts])
        with pytest.raises(SystemExit) as ending:
            command.main()
        return ending.value.code, (tmp_path / "report.md").read_text()

    return call


def test_a_later_call_adds_its_parts_and_replaces_their_earlier_runs(call):
    failed, text = call(families=False)
    assert failed and f"| {TARGETS['tests']} | not measured |" in text
    failed, text = call(tests=True)
    assert not failed and f"| {TARGETS['families']} | MISSED |" in text
    _, text = call(families=True)
    headings = [line for line in text.splitlines() if line.startswith("#")]
    assert headings == ["# A card", "## tests", "## families", "## Targets"]
    assert "MISSED" not in text and text.count("| met |") == 2


def test_another_machines_report_is_left_alone(call):
    _, before = call(tests=True)
    refusal, after = call("A dry run", tests=False)
    assert "Name another file" in refusal and after == before


def test_every_part_ends_within_nine_minutes():
    assert command.MACHINE_SECONDS + max(command.PARTS.values()) < 9 * 60


def test_a_part_is_stopped_at_its_limit():
    assert command.run(0, "machine", "dry") == ([], "STOPPED at its time limit")
