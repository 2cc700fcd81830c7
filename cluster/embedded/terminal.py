"""A named pipe that carries the router's log to the launcher's terminal, past Ray's log files."""

import contextlib
import logging
import os
import sys
import threading
from pathlib import Path

PIPE_VARIABLE = "_MOERAY_LOG_PIPE"


def pipe_in(folder: Path) -> Path:
    return folder / "terminal"


def show_log(folder: Path) -> None:
    """The launcher's end."""
    os.mkfifo(pipe_in(folder))
    pipe = os.open(pipe_in(folder), os.O_RDWR)  # as a writer too, so that it outlives a router

    def copy() -> None:
        with contextlib.suppress(OSError):  # the terminal is gone
            while True:
                os.write(sys.stderr.fileno(), os.read(pipe, 1 << 16))

    threading.Thread(target=copy, name="terminal", daemon=True).start()


def log_handler() -> logging.Handler:
    """The router's end. With no launcher listening, lines go to Ray's log of the process."""
    try:
        return _PipeHandler(os.open(os.environ[PIPE_VARIABLE], os.O_WRONLY | os.O_NONBLOCK))
    except (KeyError, OSError):
        return logging.StreamHandler()


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: int) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a paused terminal loses lines, and stalls no request
            os.write(self._pipe, f"{self.format(record)}\n".encode())
