"""Where a worker's warnings go: to the terminal, to Ray's log of it, and to /cluster."""

import logging
import sys
import threading
from collections import deque
from pathlib import Path
from urllib.parse import quote

import ray
from ray import serve

from moeray.cluster.exits import ExitRecord
from moeray.cluster.terminal import WARNINGS, pipe_handler

KEPT = 8
LONGEST = 2000  # characters, which are the last of a traceback

log = logging.getLogger(__name__)


class WorkerLog(logging.Handler):
    """Make one in each process, once its build is known."""

    def __init__(self, build: str | None) -> None:
        super().__init__()
        self._recent: deque[str] = deque(maxlen=KEPT)
        self.warnings: tuple[str, ...] = ()
        replica, context = serve.get_replica_context(), ray.get_runtime_context()
        form = f"%(asctime)s {replica.deployment.replace('%', '%%')}: %(message)s"
        for handler in filter(
            None, [self, logging.StreamHandler(sys.stderr), pipe_handler(WARNINGS)]
        ):
            handler.setLevel(logging.WARNING)
            handler.setFormatter(logging.Formatter(form, "%Y-%m-%d %H:%M:%S"))
            logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)
        threading.excepthook = _log_ended_thread

        name = quote(f"moeray-{replica.app_name}-{replica.deployment}.exit", safe="")
        folder = Path(context.get_temp_dir(), context.get_session_name(), "logs")
        self.exit = ExitRecord(folder / name, str(build))
        if self.exit.previous:
            log.error("Restarting. %s", self.exit.previous)

    def emit(self, record: logging.LogRecord) -> None:
        first, _, rest = self.format(record).encode(errors="replace").decode().partition("\n")
        self._recent.append(f"{first[:LONGEST]}\n{rest[-LONGEST:]}".rstrip())
        self.warnings = tuple(self._recent)


def _log_ended_thread(ended: threading.ExceptHookArgs) -> None:
    if not isinstance(ended.exc_value, SystemExit):
        log.error("A thread has ended", exc_info=ended.exc_value)
