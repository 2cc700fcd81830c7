"""Calls straight to the actor behind a one-replica deployment, without Serve's handles.

A call is a streaming `__ray_call__`: Ray awaits an async generator on the replica's loop,
whereas a plain function would block that loop, and Serve's health checks with it.
"""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import ray
from ray import ObjectRefGenerator, serve
from ray.exceptions import RayError

from moeray.cluster.placement import Member
from moeray.cluster.status import Status
from moeray.workers.machine.memory import resident_bytes

POLL_SECONDS = 0.5
STARTING_SECONDS = 0.03  # between looks during a start, each of which adds to its length
EAGER_SECONDS = 5  # for so long, a worker that is not there is taken to be starting
PROGRESS_SECONDS = 0.2
PROBE_SECONDS = 2
HEARTBEAT_SECONDS = 2
SILENT_SECONDS = 8  # without a heartbeat: the worker is frozen, or its host is cut off
WATCH_BEATS = 300  # Ray keeps a little for each item of a stream, until the stream ends


class Unreachable(Exception):
    """The worker is not there, failed the call or missed the deadline."""


class Peer:
    """Follows whichever replica runs a member. Its death shows at once, and its silence soon."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self._heard = Status(), time.monotonic()
        self._actor: Any = None
        self._closed = False
        self._application = member.app or serve.get_replica_context().app_name
        threading.Thread(target=self._follow, name=f"follow-{member.name}", daemon=True).start()

    @property
    def status(self) -> Status:
        status, at = self._heard
        silent = status.ready and time.monotonic() - at > SILENT_SECONDS
        return dataclasses.replace(status, state="silent") if silent else status

    def close(self) -> None:
        self._closed = True

    def send(self, method: str, *args: Any) -> ObjectRefGenerator:
        """Start a call. An object ref among `args` arrives as its value."""
        actor, state = self._actor, self.status.state
        if state != "ready":
            raise Unreachable(f"{self.member.name} is {state}")
        return _stream(actor, _run_method, method, *args)

    def receive(self, call: ObjectRefGenerator, timeout: float) -> Any:
        return _receive(self.member.name, call, timeout)

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        return self.receive(self.send(method, *args), timeout)

    def _follow(self) -> None:
        eager_until = time.monotonic() + EAGER_SECONDS
        while not self._closed:
            try:
                self._actor = self._find()
            except (RayError, Unreachable):
                time.sleep(STARTING_SECONDS if time.monotonic() < eager_until else POLL_SECONDS)
                continue
            updates = _stream(self._actor, _watch_status)
            with contextlib.suppress(Unreachable):
                for _ in range(WATCH_BEATS):
                    if self._closed:
                        return ray.cancel(updates)
                    self._hear(self.receive(updates, SILENT_SECONDS))

    def _find(self) -> Any:
        """Serve starts a replacement while the old replica is still stopping, or frozen."""
        status, silent = self.status, False
        for actor in _replicas(self._application, self.member.deployment):
            try:
                found = self.receive(_stream(actor, _run_method, "status"), PROBE_SECONDS)
            except Unreachable as error:
                silent |= not error.__cause__ and actor == self._actor
            else:
                if found.build and self.member.build in (None, found.build):
                    return actor
        if status.pid is not None and not silent:
            self._hear(Status("down", error="Its process has ended."))
        raise Unreachable(f"{self.member.name} is not running")

    def _hear(self, status: Status) -> None:
        last = self.status
        restarts = last.restarts + (last.pid not in (None, status.pid))
        self._heard = dataclasses.replace(status, restarts=restarts), time.monotonic()


def call_replica(application: str, name: str, method: str, timeout: float) -> Any:
    """One call from outside the application."""
    for actor in _replicas(application, name):
        return _receive(name, _stream(actor, _run_method, method), timeout)
    raise Unreachable(f"{name} is not running")


def statuses_in(application: str) -> Iterator[Status]:
    """Of all its workers that answer."""
    for call in [_stream(actor, _run_method, "status") for actor in _replicas(application)]:
        with contextlib.suppress(Unreachable):
            yield _receive(application, call, SILENT_SECONDS)


def _replicas(application: str, name: str = "") -> Iterator[Any]:
    prefix = f"SERVE_REPLICA::{application}#{name and f'{name}#'}"
    for entry in ray.util.list_named_actors(all_namespaces=True):
        if isinstance(entry, dict) and entry["name"].startswith(prefix):
            with contextlib.suppress(ValueError):  # it has just died
                yield ray.get_actor(entry["name"], entry["namespace"])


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
    worker: Any = serve.get_replica_context().servable_object
    last, beats, sent = Status(), 0, -math.inf
    while beats < WATCH_BEATS:
        status, waited = worker.status(), time.monotonic() - sent
        pause = HEARTBEAT_SECONDS if status == last else PROGRESS_SECONDS
        if status.state != last.state or waited > pause:
            last, beats, sent = status, beats + 1, time.monotonic()
            yield dataclasses.replace(status, resident_bytes=resident_bytes())
        await asyncio.sleep(POLL_SECONDS if last.ready else STARTING_SECONDS)
