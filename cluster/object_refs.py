"""Activations and KV blocks, carried by Ray's object store."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

from moeray.cluster.cache.reader import BlockReader
from moeray.cluster.direct import Peer, Unreachable
from moeray.workers.engine.blocks import Block
from moeray.workers.errors import ExpertsUnavailable

EXPERT_SECONDS = 120  # for one layer of a prefill chunk, on a slow and busy host
CACHE_SECONDS = 30


class ObjectRefExperts:
    """An `Experts`: one `ray.put`, read in place by every expert worker."""

    def __init__(self, peers: Sequence[Peer], timeout: float = EXPERT_SECONDS) -> None:
        self.calls = 0
        self._peers = peers
        self._timeout = timeout
        self._open: list[ray.ObjectRefGenerator] = []

    def submit(self, layer: int, hidden: Any, ids: Any, weights: Any) -> None:
        batch = ray.put((hidden, ids, weights))
        try:
            self._open = [peer.send("compute", layer, batch) for peer in self._peers]
        except Unreachable as error:
            raise ExpertsUnavailable(str(error)) from error
        self.calls += 1

    def wait(self, out: Any) -> None:
        calls, self._open = self._open, []
        deadline = time.monotonic() + self._timeout
        try:
            first, *others = [
                peer.receive(call, deadline - time.monotonic())
                for peer, call in zip(self._peers, calls, strict=True)
            ]
        except Unreachable as error:
            raise ExpertsUnavailable(str(error)) from error
        np.copyto(out, first)
        for part in others:  # in the workers' order, whichever answered first
            out += part


class RemoteBlockStore(BlockReader):
    """A `BlockStore` that saves through the cache service, and reads the folder itself.

    Through the object store, a restore would be copied twice more, and be slower than the disk.
    """

    def __init__(self, folder: Path, peer: Peer) -> None:
        super().__init__(folder)
        self._peer = peer

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._peer.call("save", ray.put(list(blocks)), timeout=CACHE_SECONDS)
