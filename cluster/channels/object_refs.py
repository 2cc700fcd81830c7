"""Large batches of activations, in objects of Ray's store that both ends map.

A new object for each layer would cost a copy on one thread, at each end. So each end puts one
object once and writes it in place, and a call only says how many of its rows count. Ray neither
moves nor spills an object that is mapped.
"""

import ctypes
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.planning.plan import RELAY_TOKENS
from moeray.workers.spec import ModelSpec

EXPERT_SECONDS = 120  # for one layer of a prefill chunk, on a slow and busy host


@dataclass(frozen=True)
class Shared:
    """Inside it, a ref crosses a call as a ref."""

    ref: ray.ObjectRef

    @classmethod
    def put(cls, *widths: int) -> "Shared":
        """The number of the call that its rows belong to, and an array of rows for each width."""
        rows = [np.zeros((RELAY_TOKENS, width), np.float32) for width in widths]
        return cls(ray.put([np.zeros(1, np.int64), *rows]))

    def mapped(self) -> list[NDArray[Any]]:
        return [_writable(array) for array in ray.get(self.ref)]


class ObjectRefExperts:
    """An `Experts`, for up to RELAY_TOKENS."""

    def __init__(
        self, peers: Sequence[Peer], client: int, spec: ModelSpec, threads: ThreadPool
    ) -> None:
        self._calls, self._wait_seconds, self._transport_seconds = 0, 0.0, 0.0
        self._sent_at = 0.0
        self._peers, self._client, self._threads = peers, client, threads
        self._inputs = Shared.put(spec.hidden, spec.routing.active, spec.routing.active)
        self._number, *self._rows = self._inputs.mapped()
        self._sums: dict[Peer, tuple[int | None, list[NDArray[Any]]]] = {}  # with its process
        self._open: list[ray.ObjectRefGenerator] = []

    def counters(self) -> dict[str, float]:
        return {
            "object_ref_calls": self._calls,
            "expert_wait_seconds": self._wait_seconds,
            "transport_seconds": self._transport_seconds,
        }

    def submit(self, layer: int, hidden: Any, ids: Any, weights: Any) -> None:
        began = time.monotonic()
        self._number[0] = number = time.monotonic_ns()
        shared_hidden, shared_ids, shared_weights = (x[: len(hidden)] for x in self._rows)
        _native.copy(self._threads, hidden, shared_hidden)
        shared_ids.view(np.int32)[:], shared_weights[:] = ids, weights
        try:
            for peer in self._peers:
                self._connect(peer)
            call = "compute", self._client, number, layer, len(hidden)
            self._open = [peer.send(*call) for peer in self._peers]
        except Unreachable as error:
            raise ExpertsUnavailable(str(error)) from error
        self._calls += 1
        self._sent_at = time.monotonic()
        self._wait_seconds += self._sent_at - began
        self._transport_seconds += self._sent_at - began

    def wait(self, out: Any) -> None:
        calls, self._open = self._open, []
        began = time.monotonic()
        try:
            seconds = [
                peer.receive(call, began + EXPERT_SECONDS - time.monotonic())
                for peer, call in zip(self._peers, calls, strict=True)
            ]
        except Unreachable as error:
            self._sums.clear()
            raise ExpertsUnavailable(str(error)) from error
        numbers, sums = zip(*(self._sums[peer][1] for peer in self._peers), strict=True)
        if any(number != self._number for number in numbers):
            self._sums.clear()
            raise ExpertsUnavailable("An expert worker's sums are not those of this call.")
        _native.add_up(self._threads, tuple(rows[: len(out)] for rows in sums), out)
        ended = time.monotonic()
        self._wait_seconds += ended - began
        self._transport_seconds += max(ended - max(self._sent_at + max(seconds), began), 0)

    def _connect(self, peer: Peer) -> None:
        if (pid := peer.status.pid) and peer in self._sums and self._sums[peer][0] == pid:
            return
        theirs = peer.call("connect", self._client, self._inputs, timeout=EXPERT_SECONDS)
        try:
            self._sums[peer] = pid, theirs.mapped()
        except ray.exceptions.RayError as error:
            raise Unreachable(f"{peer.member.name} has died") from error


class ObjectRefServer:
    """An expert worker's end, for one client. Make it on a thread that is bound to its node."""

    def __init__(self, shard: ExpertShard) -> None:
        self._shard, self._turn = shard, threading.Lock()
        self._sums = Shared.put(shard.spec.hidden)
        self._number, self._rows = self._sums.mapped()
        self._inputs: list[NDArray[Any]] = []

    def connect(self, inputs: Shared) -> Shared:
        self._inputs = inputs.mapped()
        return self._sums

    def compute(self, number: int, layer: int, tokens: int) -> float:
        """Returns the seconds that it took. Requests in the mailbox get turns in between."""
        with self._turn:
            began = time.monotonic()
            latest, *rows = self._inputs
            if latest[0] != number:  # its caller gave up on it, and may be reading later sums
                raise ExpertsUnavailable("A later call has overtaken this one.")
            hidden, ids, weights = (x[:tokens] for x in rows)
            self._shard.compute(layer, hidden, ids.view(np.int32), weights, self._rows[:tokens])
            self._number[0] = number
            return time.monotonic() - began


def _writable(array: NDArray[Any]) -> NDArray[Any]:
    memory: Any = (ctypes.c_byte * array.nbytes).from_address(array.ctypes.data)
    memory.mapping = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)
