"""Activations, carried by Ray's object store."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray

from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.workers.errors import ExpertsUnavailable

EXPERT_SECONDS = 120  # for one layer of a prefill chunk, on a slow and busy host


class ObjectRefExperts:
    """An `Experts`: one `ray.put`, read in place by every expert worker."""

    def __init__(self, peers: Sequence[Peer], timeout: float = EXPERT_SECONDS) -> None:
        self._calls, self._wait_seconds, self._transport_seconds = 0, 0.0, 0.0
        self._sent_at = 0.0
        self._peers = peers
        self._timeout = timeout
        self._open: list[ray.ObjectRefGenerator] = []

    def counters(self) -> dict[str, float]:
        return {
            "object_ref_calls": self._calls,
            "expert_wait_seconds": self._wait_seconds,
            "transport_seconds": self._transport_seconds,
        }

    def submit(self, layer: int, hidden: Any, ids: Any, weights: Any) -> None:
        began = time.monotonic()
        batch = ray.put((hidden, ids, weights))
        try:
            self._open = [peer.send("compute", layer, batch) for peer in self._peers]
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
            replies = [
                peer.receive(call, began + self._timeout - time.monotonic())
                for peer, call in zip(self._peers, calls, strict=True)
            ]
        except Unreachable as error:
            raise ExpertsUnavailable(str(error)) from error
        (first, *others), seconds = zip(*replies, strict=True)
        np.copyto(out, first)
        for part in others:  # in the workers' order, whichever answered first
            out += part
        ended = time.monotonic()
        self._wait_seconds += ended - began
        self._transport_seconds += max(ended - max(self._sent_at + max(seconds), began), 0)
