import pytest

from moeray.cluster import exits
from moeray.cluster.embedded import kept_logs


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ("b 7 2\n", "Process 7 was killed (SIGKILL), probably as it ran out of memory"),
        ("b 7 3\n", "Process 7 was killed (SIGKILL): by a user"),
        ("b 7 2\nfailed: ValueError: no\n", "Process 7 failed: ValueError: no"),
        ("b 7 2\nFatal Python error: Bus error\n\nStack:", "Process 7 crashed with SIGBUS"),
        ("other 7 2\n", None),
        ("", None),
    ],
)
def test_the_cause_of_an_exit(tmp_path, monkeypatch, record, said):
    monkeypatch.setattr(exits, "oom_kills", lambda: 3)
    (path := tmp_path / "record").write_text(record)
    cause = exits.cause_in(path, "b")
    assert (cause and cause[: len(said)]) == said


def test_kept_logs_are_bounded_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(kept_logs, "FILE_BYTES", 4)
    (logs := tmp_path / "ray/session_latest/logs").mkdir(parents=True)
    for n in range(kept_logs.FILES + 1):
        (logs / str(n)).write_text("the last")
    for n in range(kept_logs.RUNS):
        (tmp_path / f"moeray/logs/2000-01-01_00-00-0{n}_1").mkdir(parents=True)
    kept = kept_logs.keep_logs(tmp_path)
    assert [path.read_text() for path in kept.iterdir()] == ["last"] * kept_logs.FILES
    assert len([*kept.parent.iterdir()]) == kept_logs.RUNS and kept.stat().st_mode & 0o77 == 0
