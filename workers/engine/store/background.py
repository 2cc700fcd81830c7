"""Calls that may block for ever."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """Starts calls in order. Unlike an executor's, its threads never hold up an exit."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """End the threads after the calls already submitted."""
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            self._run(*item)
            del item  # its arguments and result may be large
        self.close()  # for the next thread

    @staticmethod
    def _run(future: Future[T], call: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """On a thread of its own."""
    thread = Background(name)
    future = thread.submit(call)
    thread.close()
    return future
