"""Bringing experts from the expert workers' memory to the GPU, a group at a time."""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.gpu.ops import sleeping_event
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.experts.staging import Owner, StageOrder
from moeray.workers.gpu.pinned import Pinned
from moeray.workers.planning.plan import RING_HEADER_BYTES, RING_SLOTS


@dataclass(frozen=True)
class Slot:
    start: int
    host: Tensor
    device: Tensor
    copied: Any  # from here on the device may read its half, and the host overwrite its own
    used: Any  # from here on the device's half may be overwritten


class Ring:
    """While the GPU computes with one slot, the next crosses the bus and a third is staged."""

    def __init__(
        self,
        device: torch.device,
        slot_bytes: int,
        owner: Owner,
        stage: Callable[[StageOrder], None],
    ) -> None:
        self._streams = torch.get_device_module(device)
        self.copy_stream = self._streams.Stream()
        self._slot_bytes, self._owner, self._stage = slot_bytes, owner, stage
        file = os.memfd_create("moeray-ring")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, RING_SLOTS * slot_bytes)
        self._path = f"/proc/{os.getpid()}/fd/{file}"
        self._pinned = Pinned(np.memmap(self._path, np.uint8, "r+"), device)
        self._numbers = itertools.count(time.monotonic_ns())
        self._slots = itertools.cycle(
            [
                Slot(
                    index * slot_bytes,
                    host,
                    torch.empty(slot_bytes, dtype=torch.uint8, device=device),
                    sleeping_event(device),
                    sleeping_event(device),
                )
                for index, host in enumerate(self._pinned.bytes.split(slot_bytes))
            ]
        )
        # The slots' memory may be that of tensors with work still queued on this stream.
        self.copy_stream.wait_stream(self._streams.current_stream())

    def carry(
        self, layer: int, packed: PackedExpert, experts: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Groups of `experts`, in order: their ids, and their bytes with a row for each.

        A group is valid for the work that is queued before the next is asked for.
        """
        most = min((self._slot_bytes - RING_HEADER_BYTES) // packed.nbytes, RING_HEADER_BYTES // 4)
        for first in range(0, len(experts), most):
            group, slot = experts[first : first + most], next(self._slots)
            self._fill(slot, layer, packed, group)
            end = RING_HEADER_BYTES + len(group) * packed.nbytes
            with self._streams.stream(self.copy_stream):
                slot.used.wait()
                slot.device[:end].copy_(slot.host[:end], non_blocking=True)
                slot.copied.record()
            slot.copied.wait()
            try:
                yield (
                    slot.device[: 4 * len(group)].view(torch.int32),
                    slot.device[RING_HEADER_BYTES:end].view(len(group), -1),
                )
            finally:
                slot.used.record()

    def _fill(self, slot: Slot, layer: int, packed: PackedExpert, group: Sequence[int]) -> None:
        slot.copied.synchronize()
        slot.host.numpy()[: 4 * len(group)].view(np.int32)[:] = group
        start = slot.start + RING_HEADER_BYTES
        self._stage(
            StageOrder(self._owner, self._path, next(self._numbers), start, layer, group, packed)
        )
