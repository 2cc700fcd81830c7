"""What is piped into a command."""

import contextlib
import fcntl
import os
import select
import sys
from pathlib import Path

from moeray.cluster.saved_text import read_text

MOST_BYTES = 64 << 20
QUIET_SECONDS = 2


def piped_text(expected: bool) -> str:
    """Unless it is expected, input may be a pipe that ssh or a script holds open and never uses."""
    if sys.stdin is None or (sys.stdin.isatty() and not expected):
        return ""
    if fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:  # as under nohup
        return ""
    if not (expected or select.select([sys.stdin], [], [], QUIET_SECONDS)[0]):
        if not (_is_a_commands_output() or select.select([sys.stdin], [], [], 0)[0]):
            print(
                f"Nothing came on standard input in {QUIET_SECONDS} seconds, so the message goes "
                "alone. To wait for it, add a last argument -",
                file=sys.stderr,
            )
            return ""
        print("Waiting for the command before the pipe.", file=sys.stderr)
    return read_text(sys.stdin.buffer, "Standard input", MOST_BYTES)


def _is_a_commands_output() -> bool:
    """As in `make | moeray chat`, however long that takes to say anything."""
    pipe = os.readlink("/proc/self/fd/0")
    for process in Path("/proc").glob("[0-9]*") if pipe.startswith("pipe:") else ():
        with contextlib.suppress(OSError):
            if os.readlink(process / "fd/1") == pipe:
                return True
    return False
