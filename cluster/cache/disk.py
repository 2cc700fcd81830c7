"""Calls to a disk that may never answer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from moeray.workers.engine.store.background import Background

THREADS = 4
STUCK_SECONDS = 10.0

T = TypeVar("T")


class Disk:
    """Callers give up in time, and none waits once every thread is stuck.

    Or their blocks would pile up in Ray's object store, which activations need too.
    """

    def __init__(self) -> None:
        self._threads = Background("disk", THREADS)
        self._began: dict[int, float] = {}  # by thread

    @property
    def error(self) -> str | None:
        return self._complaint() if self._stuck_threads() else None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Raises TimeoutError. A call that has begun may still take effect later."""
        if self._stuck_threads() < THREADS:
            future = self._threads.submit(lambda: self._timed(function, args))
            if wait([future], STUCK_SECONDS).done:
                return future.result()
            future.cancel()
        raise TimeoutError(self._complaint())

    def _timed(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._began[threading.get_ident()] = time.monotonic()
        try:
            return function(*args)
        finally:
            del self._began[threading.get_ident()]

    def _stuck_threads(self) -> int:
        return sum(time.monotonic() - at >= STUCK_SECONDS for at in self._began.copy().values())

    def _complaint(self) -> str:
        return f"The cache's disk has not answered in {STUCK_SECONDS:g} seconds"
