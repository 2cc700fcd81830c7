"""Named pipes that carry the workers' logs to the launcher's terminal, past Ray's log files."""

import contextlib
import logging
import os
import sys
import threading
from pathlib import Path

FOLDER_VARIABLE = "_MOERAY_LOG_PIPES"
REQUESTS, WARNINGS = "requests", "warnings"


def show_log(pipe_path: Path) -> None:
    """The launcher's end."""
    os.mkfifo(pipe_path)
    pipe = os.open(pipe_path, os.O_RDWR)  # as a writer too, so that it outlives a worker

    def copy() -> None:
        with contextlib.suppress(OSError):  # the terminal is gone
            while True:
                os.write(sys.stderr.fileno(), os.read(pipe, 1 << 16))

    threading.Thread(target=copy, name="terminal", daemon=True).start()


def pipe_handler(name: str) -> logging.Handler | None:
    """A worker's end, if a launcher is listening."""
    try:
        path = Path(os.environ[FOLDER_VARIABLE], name)
        return _PipeHandler(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except (KeyError, OSError):
        return None


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: int) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a paused terminal loses lines, and stalls no request
            os.write(self._pipe, f"{self.format(record)}\n".encode(errors="replace"))
