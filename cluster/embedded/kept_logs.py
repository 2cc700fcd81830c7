"""The logs of a run that has failed, kept where the user can find them."""

import os
import shutil
import time
from pathlib import Path

RUNS = 5
FILES = 128  # the latest
FILE_BYTES = 256 << 10  # the last


def keep_logs(folder: Path) -> Path:
    """From the embedded Ray's folder, which is about to be removed."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    runs = Path(state, "moeray/logs")
    kept = runs / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}"
    kept.mkdir(0o700, parents=True)
    for old in sorted(runs.glob("????-??-??_??-??-??_*"))[:-RUNS]:
        shutil.rmtree(old, ignore_errors=True)
    found = [*folder.glob("head.log"), *(folder / "ray/session_latest/logs").rglob("*")]
    logs = [path for path in found if path.is_file() and path.stat().st_size]
    for path in sorted(logs, key=os.path.getmtime)[-FILES:]:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - FILE_BYTES))
            (kept / path.name).write_bytes(log.read())
    return kept
