"""Starting the embedded Ray, and leaving nothing of it behind."""

import contextlib
import ctypes
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from moeray.cluster.embedded.environment import private_environment
from moeray.workers.errors import UserError

if TYPE_CHECKING:
    from moeray.cluster.planning.config import ServerConfig

# Collecting garbage would take a sixth of the time of its imports.
HEAD = "import gc; gc.disable(); from moeray.cluster.embedded.head import main; main()"
PR_SET_CHILD_SUBREAPER = 36
LONGEST_TEMP_DIR = 20  # Ray and we add about 85 characters, and a socket's path holds 107
CLOSE_SECONDS = 8
FEWEST_FILES = 256  # with too few, Ray starts its workers again and again
DAEMONS = ("raylet", "gcs_server")


def ending(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    memory = ", by a user or for lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{memory}"


class EmbeddedRay:
    """Its head imports Ray from the outset, so that a plan can be made meanwhile.

    Use one in a process with no other children: `kill` ends all of this one's descendants.
    """

    def __init__(self) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        if most_files < FEWEST_FILES:
            raise UserError(
                f"A process may open only {most_files} files, and a worker needs {FEWEST_FILES}. "
                "Raise `ulimit -Hn`, or the service's LimitNOFILE."
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= LONGEST_TEMP_DIR else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="moeray-", dir=parent))
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our children
        with (self.folder / "head.log").open("wb") as log:
            self._head = subprocess.Popen(
                [sys.executable, "-c", HEAD, self.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=private_environment(self.folder, os.environ),
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, config: "ServerConfig") -> None:
        (self.folder / "config").write_bytes(pickle.dumps(config))
        self._tell(b"start")

    def owns(self, pid: int) -> bool:
        return any(process.pid == pid for process in psutil.Process().children(recursive=True))

    def check(self) -> None:
        """Raises if Ray is gone."""
        if (failure := self.folder / "failure").exists() and (text := failure.read_text().strip()):
            raise UserError(f"Ray has stopped: {text.splitlines()[-1].rstrip('.')}.")
        if self._head.poll() is None:
            return
        name, status = "head", self._head.returncode
        for orphan in psutil.Process().children():  # the head ends at once when its raylet does
            with contextlib.suppress(psutil.Error):
                if (own := orphan.name()) in DAEMONS and status > 0 and (found := orphan.wait(0)):
                    name, status = own, found
        raise UserError(f"Ray has stopped: its {name} process {ending(status)}.")

    def drain(self) -> None:
        """Start refusing new requests. `drained` says when the open ones have had their time."""
        self._tell(b"drain")

    @property
    def drained(self) -> bool:
        return (self.folder / "drained").exists()

    def close(self) -> None:
        """Give the workers a moment to end their requests and save their blocks."""
        assert self._head.stdin
        self._head.stdin.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        while time.monotonic() < deadline and self._head.poll() is None:
            if (self.folder / "closed").exists():
                return
            time.sleep(0.02)

    def kill(self) -> None:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)

    def _tell(self, line: bytes) -> None:
        assert self._head.stdin
        with contextlib.suppress(BrokenPipeError):  # which `check` reports
            os.write(self._head.stdin.fileno(), line + b"\n")
