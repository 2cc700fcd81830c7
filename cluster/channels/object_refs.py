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
from moeray.workers.errors import ExpertsUnavailable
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


def stored_slots(peers: Sequence[Peer], client: int) -> list["_native.Slot"]:
    """An attention worker's, one at each expert worker."""
    try:
        return [peer.call("stored_slot", client, timeout=FETCH_SECONDS).mapped() for peer in peers]
    except (Unreachable, ray.exceptions.RayError) as error:
        raise ExpertsUnavailable(f"An expert worker's objects are gone: {error}") from error
