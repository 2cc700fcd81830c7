"""Bringing experts from the expert workers' memory to the GPU, a group at a time."""

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.gpu.ops import sleeping_event
from moeray.workers.experts.mailbox import Address
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.experts.staging import Descriptor, StageOrder, Stagers
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.pinned import Pinned
from moeray.workers.machine.memory import shared_file
from moeray.workers.planning.plan import RING_HEADER_BYTES, RING_SLOTS

AHEAD = RING_SLOTS - 2  # groups that are ordered before their turn


@dataclass(frozen=True)
class Slot:
    start: int
    host: Tensor
    device: Tensor
    copied: Any  # from here on the device may read its half, and the host overwrite its own
    used: Any  # from here on the device's half may be overwritten

    def group(self, packed: PackedExpert, count: int) -> tuple[Tensor, Tensor]:
        """On the device: the ids of that many experts, and their bytes with a row for each."""
        rows = self.device[RING_HEADER_BYTES:][: count * packed.nbytes]
        return self.device[: 4 * count].view(torch.int32), rows.view(count, -1)


class Ring:
    """While the GPU computes with one slot, the next crosses the bus and two more are staged."""

    def __init__(self, device: torch.device, slot_bytes: int, workers: ExpertWorkers) -> None:
        self._streams = torch.get_device_module(device)
        self.copy_stream = self._streams.Stream()
        self._slot_bytes, self._workers = slot_bytes, workers
        file = shared_file("moeray-ring")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, RING_SLOTS * slot_bytes)
        self._file = Descriptor.of(file)
        self._pinned = Pinned(np.memmap(self._file.path, np.uint8, "r+"), device)
        self._stagers: Stagers | None = None
        self._addresses: Sequence[Address] = ()
        self.slots = [
            Slot(
                index * slot_bytes,
                host,
                torch.empty(slot_bytes, dtype=torch.uint8, device=device),
                sleeping_event(device),
                sleeping_event(device),
            )
            for index, host in enumerate(self._pinned.bytes.split(slot_bytes))
        ]
        self._turns = itertools.cycle(self.slots)
        self.staging_seconds = 0.0  # that the workers spent on the last `carry`
        # The slots' memory may be that of tensors with work still queued on this stream.
        self.copy_stream.wait_stream(self._streams.current_stream())

    def group_size(self, packed: PackedExpert) -> int:
        return min((self._slot_bytes - RING_HEADER_BYTES) // packed.nbytes, RING_HEADER_BYTES // 4)

    def carry(
        self, layer: int, packed: PackedExpert, experts: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Groups of `experts`, in order, as `Slot.group` has them.

        A group is valid for the work that is queued before the next is asked for.
        """
        most, stagers = self.group_size(packed), self._connected()
        groups = [
            (experts[at : at + most], next(self._turns)) for at in range(0, len(experts), most)
        ]
        computing = self._streams.current_stream()

        def order(group: Sequence[int], slot: Slot) -> None:
            slot.copied.synchronize()
            slot.host.numpy()[: 4 * len(group)].view(np.int32)[:] = group
            stagers.order(StageOrder(slot.start + RING_HEADER_BYTES, layer, group, packed))

        self._addresses, addresses = (), self._addresses  # until no order is open
        self.staging_seconds = 0.0
        for early in groups[:AHEAD]:
            order(*early)
        for at, (group, slot) in enumerate(groups):
            if at + AHEAD < len(groups):
                order(*groups[at + AHEAD])
            self.staging_seconds += stagers.wait()
            end = RING_HEADER_BYTES + len(group) * packed.nbytes
            with self._streams.stream(self.copy_stream):
                slot.used.wait()
                slot.device[:end].copy_(slot.host[:end], non_blocking=True)
                slot.copied.record()
            slot.copied.wait(computing)
            try:
                yield slot.group(packed, len(group))
            finally:
                slot.used.record(computing)
        self._addresses = addresses

    def _connected(self) -> Stagers:
        """Anew after a worker's restart, and after a `carry` that did not finish."""
        addresses = self._workers.addresses
        if not self._stagers or addresses != self._addresses:
            if self._stagers:
                self._stagers.close()
            self._stagers = Stagers(self._file, len(addresses), self._workers.open_line)
            self._addresses = addresses
        return self._stagers
