"""Why a worker died. Each keeps a file for its last words, which its replacement reads."""

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path

LONGEST = 2000  # characters
SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Aborted": "SIGABRT",
}
_FATAL = re.compile(r"Fatal Python error: (.*)\n+")


class ExitRecord:
    """The first line has the build, the process id and the kernel's count of OOM kills."""

    def __init__(self, path: Path, build: str) -> None:
        self.previous = cause_in(path, build)
        path.unlink(missing_ok=True)  # a frozen process may still have it open
        self._file = path.open("a", errors="replace", buffering=1)
        self._file.write(f"{build} {os.getpid()} {oom_kills()}\n")
        faulthandler.enable(self._file, all_threads=False)
        faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)

    def fail(self, why: str) -> None:
        with contextlib.suppress(OSError):
            self._file.write(f"failed: {why}\n")

    def clear(self) -> None:
        """For an end that was asked for."""
        self._file.truncate(0)


def cause_in(path: Path, build: str) -> str | None:
    try:
        head, _, words = path.read_text(errors="replace").partition("\n")
        its_build, pid, kills = head.split()
        new_kills = oom_kills() - int(kills)
    except (OSError, ValueError):
        return None
    if its_build != build:  # a new deployment has taken its place
        return None
    return f"Process {pid} {_cause(words, new_kills)}"[:LONGEST].rstrip()


def oom_kills() -> int:
    """On the whole host, those for a cgroup's limit included."""
    found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def _cause(words: str, new_kills: int) -> str:
    if found := _FATAL.search(words):
        name = SIGNALS.get(found[1], "a fatal error")
        return (
            f"crashed with {name} ({found[1]}).\n{words[found.end() :].partition('Extension')[0]}"
        )
    if words.startswith("failed: "):
        return words
    if words:  # only that handler writes a bare stack
        return "was ended by SIGTERM."
    if new_kills:
        return (
            "was killed (SIGKILL), probably as it ran out of memory: the kernel has ended "
            f"{new_kills} processes for that since it started. `dmesg` names them."
        )
    return "was killed (SIGKILL): by a user, or by Ray after it had stopped answering."
