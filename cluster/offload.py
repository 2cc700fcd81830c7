"""CPU work off the event loop, such that one request's long work holds up no other request.

Python runs one thread at a time, so more busy threads only starve the loop. Short work starts at
once. Long work takes turns at its checkpoints, and ends at one if cancelled.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.01

_threads = ThreadPoolExecutor(1024, "offload")  # made as needed; nearly all of them wait
_current: ContextVar["_Work | None"] = ContextVar("work", default=None)


async def offload(function: Callable[..., T], *args: Any, expected: float = 0.0) -> T:
    """`expected` is a guess at its seconds. Work that keeps to an equal guess runs in order."""
    work, loop = _Work(expected), asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(_threads, copy_context().run, work.run, function, args)
    finally:
        work.cancel()


def checkpoint() -> None:
    """For every loop whose length a client decides. It may wait, so hold no lock."""
    if (work := _current.get()) and time.monotonic() >= work.due:
        work.take_turn()


def run_on(executor: Executor, function: Callable[..., T], *args: Any) -> T:
    """From offloaded work, which lets others have their turns while it waits."""
    if not (work := _current.get()):
        return executor.submit(function, *args).result()
    work.step_aside()
    result = executor.submit(work.unless_cancelled, function, args).result()
    work.take_turn()
    return result


class _Work:
    _lock = threading.Lock()
    _long: ClassVar[dict["_Work", tuple[float, int]]] = {}  # its seconds, and its arrival
    _arrivals = itertools.count()

    def __init__(self, expected: float) -> None:
        self.due = 0.0
        self._expected, self._arrival = expected, next(self._arrivals)
        self._cancelled = False
        self._go = threading.Event()

    def run(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        _current.set(self)
        self._began = time.thread_time()
        try:
            self.take_turn()
            return function(*args)
        finally:
            self.step_aside()

    def step_aside(self) -> None:
        with self._lock:
            if self._long.pop(self, None):
                self._wake_next()

    def unless_cancelled(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        if self._cancelled:
            raise asyncio.CancelledError
        return function(*args)

    def take_turn(self) -> None:
        seconds = max(self._expected, time.thread_time() - self._began)
        if seconds >= SLICE_SECONDS:
            with self._lock:
                self._long[self] = seconds, self._arrival
                self._go.clear()
                self._wake_next()
            if not self._cancelled:
                self._go.wait()
        if self._cancelled:
            raise asyncio.CancelledError
        self.due = time.monotonic() + SLICE_SECONDS

    def cancel(self) -> None:
        self._cancelled = True
        self._go.set()

    def _wake_next(self) -> None:
        if self._long:
            # Half of the time is the oldest's, or a run of shorter work would starve it.
            by_age = int(time.monotonic() / (4 * SLICE_SECONDS)) % 2
            min(self._long, key=lambda work: self._long[work][by_age:])._go.set()
