"""Calls straight to the actor behind a one-replica deployment, without Serve's handles.

A call is a streaming `__ray_call__`: Ray awaits an async generator on the replica's loop,
whereas a plain function would block that loop, and Serve's health checks with it.
"""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import ObjectRefGenerator, serve
from ray.exceptions import RayError

from moeray.cluster.placement import Seat
from moeray.cluster.status import Status

POLL_SECONDS = 0.5


class Unreachable(Exception):
    """The worker is not there, failed the call or missed the deadline."""


class Peer:
    """Follows whichever replica fills a seat. Its death shows at once, without polling."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.status = Status()
        self._actor: Any = None
        self._application = serve.get_replica_context().app_name
        threading.Thread(target=self._follow, name=f"follow-{seat.name}", daemon=True).start()

    def send(self, method: str, *args: Any) -> ObjectRefGenerator:
        """Start a call. An object ref among `args` arrives as its value."""
        actor, state = self._actor, self.status.state
        if state != "ready":
            raise Unreachable(f"{self.seat.name} is {state}")
        return _stream(actor, _run_method, method, *args)

    def receive(self, call: ObjectRefGenerator, timeout: float) -> Any:
        return _receive(self.seat.name, call, timeout)

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        return self.receive(self.send(method, *args), timeout)

    def _follow(self) -> None:
        while True:
            try:
                self._actor = _find(self._application, self.seat.name)
                for update in _stream(self._actor, _watch_status):
                    restarts = self.status.restarts
                    self.status = dataclasses.replace(ray.get(update), restarts=restarts)
            except (RayError, Unreachable):
                pass  # not there yet, or gone
            if self.status.pid is not None:
                self.status = Status("down", restarts=self.status.restarts + 1)
            time.sleep(POLL_SECONDS)


def call_replica(application: str, name: str, method: str, timeout: float) -> Any:
    """One call from outside the application."""
    return _receive(name, _stream(_find(application, name), _run_method, method), timeout)


def _find(application: str, name: str) -> Any:
    prefix = f"SERVE_REPLICA::{application}#{name}#"
    for entry in ray.util.list_named_actors(all_namespaces=True):
        if isinstance(entry, dict) and entry["name"].startswith(prefix):
            with contextlib.suppress(ValueError):  # it has just died
                return ray.get_actor(entry["name"], entry["namespace"])
    raise Unreachable(f"{name} is not running")


def _receive(name: str, call: ObjectRefGenerator, timeout: float) -> Any:
    if not ray.wait([call], timeout=max(timeout, 0))[0]:
        raise Unreachable(f"{name} did not answer in time")
    try:
        return ray.get(next(call), timeout=max(timeout, 1))
    except (RayError, StopIteration) as error:
        cause = getattr(error, "cause", None) or type(error).__name__
        raise Unreachable(f"{name} failed: {cause}") from error


def _stream(actor: Any, generator: Any, *args: Any) -> ObjectRefGenerator:
    # `.options()` allows streaming only on methods that are themselves generators.
    return actor.__ray_call__._remote(args=[generator, *args], kwargs={}, num_returns="streaming")


async def _run_method(_: Any, method: str, *args: Any) -> AsyncIterator[Any]:
    worker = serve.get_replica_context().servable_object
    yield await asyncio.to_thread(getattr(worker, method), *args)


async def _watch_status(_: Any) -> AsyncIterator[Status]:
    last = None
    while True:
        worker: Any = serve.get_replica_context().servable_object  # None until it is constructed
        if worker is not None and (status := worker.status()) != last:
            yield (last := status)
        await asyncio.sleep(1 if last and last.ready else 0.1)
