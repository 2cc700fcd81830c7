"""Large batches of activations, in objects of Ray's store that both ends map.

A new object and a Ray call for each layer would cost several copies and milliseconds. So an expert
worker puts one object for each attention worker, and hands out its ref. Both then use it in place,
as a slot of the mailbox. Ray neither moves nor spills an object that is mapped.
"""

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.mailbox import TIMEOUT_SECONDS, Address, Mailbox
from moeray.workers.spec import ModelSpec

FETCH_SECONDS = 10


@dataclass(frozen=True)
class StoredSlot:
    """Inside it, the ref crosses a call as a ref."""

    ref: ray.ObjectRef
    shape: tuple[int, int, int]

    @classmethod
    def put(cls, spec: ModelSpec, tokens: int) -> "StoredSlot":
        """Its pages go to the calling thread's NUMA node."""
        shape = tokens, spec.hidden, spec.routing.active
        size = _native.SlotShape(*shape).bytes + mmap.PAGESIZE
        return cls(ray.put(np.zeros(size, np.uint8)), shape)

    def mapped(self) -> "_native.Slot":
        stored, shape = ray.get(self.ref, timeout=FETCH_SECONDS), _native.SlotShape(*self.shape)
        start = stored.ctypes.data + -stored.ctypes.data % mmap.PAGESIZE
        writable: Any = (ctypes.c_byte * shape.bytes).from_address(start)
        writable.owners = stored, self.ref
        return _native.Slot(np.frombuffer(writable, np.uint8), shape)


class ObjectRefExperts:
    """An `Experts`, once it is attached."""

    def __init__(
        self,
        peers: Sequence[Peer],
        client: int,
        placement: int,
        threads: ThreadPool,
        shares_cores: bool,
    ) -> None:
        self._peers, self._client, self._cpu = peers, client, threads.cpus[0]
        self._native = _native.MailboxClient(threads, placement, shares_cores, TIMEOUT_SECONDS)
        self.submit, self.wait = self._native.submit, self._native.wait

    def counters(self) -> dict[str, float]:
        return {
            "object_ref_calls": self._native.calls,
            "expert_wait_seconds": self._native.wait_seconds,
            "transport_seconds": self._native.transport_seconds,
        }

    def attach(self, addresses: Sequence[Address]) -> None:
        """Between steps. A worker's mailbox tells whether it lives."""
        try:
            stored = [
                p.call("stored_slot", self._client, timeout=FETCH_SECONDS) for p in self._peers
            ]
            slots = [each.mapped() for each in stored]
        except (Unreachable, ray.exceptions.RayError) as error:
            raise ExpertsUnavailable(f"An expert worker's objects are gone: {error}") from error
        boxes = [Mailbox(address) for address in addresses]
        self._native.attach(
            [(slot, box.file, box) for slot, box in zip(slots, boxes, strict=True)],
            [self._cpu in address.cpus for address in addresses],
        )
