"""Ray's workers as copies of one process, since importing is most of a new one's start.

Ray runs this file in place of its own script for setting up a worker. So it imports little.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback

ADDRESS_VARIABLE = "_MOERAY_FORK_SERVER"


def start(address: str) -> None:
    """Call it before any thread starts. The server ends when the caller does."""
    os.environ[ADDRESS_VARIABLE] = address
    gc.freeze()  # or collections would walk, and so copy, all that the workers share
    listener = socket.create_server(address, family=socket.AF_UNIX)
    caller_lives, held_open = os.pipe()
    if os.fork():
        listener.close()
        return os.close(caller_lives)
    try:
        os.close(held_open)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        with listener:
            sys.argv, environment = _serve(listener, caller_lives)
        os.close(caller_lives)
        os.setpgid(0, 0)
        os.environ.update(environment)
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:  # which the caller's handlers must not take for its own
        sys.exit(traceback.format_exc())
    sys.exit()


def _serve(listener: socket.socket, caller_lives: int) -> tuple[list[str], dict[str, str]]:
    """Returns only in a new worker."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps them
    while caller_lives not in select.select([listener.fileno(), caller_lives], [], [])[0]:
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            request = stream.read()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            command, environment = json.loads(request)
            return command, environment
    os._exit(0)


def _ask(command: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(os.environ[ADDRESS_VARIABLE])
        except OSError:  # it was killed, and a worker must still be replaced
            os.execv(sys.executable, [sys.executable, *command])
        server.sendall(json.dumps([command, dict(os.environ)]).encode())


if __name__ == "__main__":
    _ask([each for each in sys.argv[1:] if each != "--language=PYTHON"])  # which is for the set-up
