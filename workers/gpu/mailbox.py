"""Reaching the expert workers from the GPU itself, so that a decode step is one graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from triton import cdiv

from moeray.kernels.gpu import exchange
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.mailbox import Address, Mailbox
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.pinned import Pinned

LANE = 1  # the host's own calls take the other
DEADLINE_SECONDS = 10.0
TILE = 512
FAILURES = {
    exchange.LATE.value: "missed its deadline",
    1: "holds another version of the placement",
    2: "refused the layer or an expert id",
}


class GpuMailbox:
    """An `Experts`, inside `polled`. Graphs find the slots through a table on the device."""

    def __init__(self, workers: ExpertWorkers, device: torch.device) -> None:
        self._workers, self._device = workers, device
        self._milliseconds = round(DEADLINE_SECONDS * 1000)
        self._peers = torch.zeros(workers.mailboxes, dtype=torch.int64, device=device)
        self._failed = torch.zeros(1, dtype=torch.int32, device=device)
        self._addresses: list[Address] = []

    @contextmanager
    def polled(self) -> Iterator[None]:
        """One step, which must have finished by the end. Raises if any of its sums is void."""
        if self._workers.addresses != self._addresses:
            self.attach()
        if not all(box.is_served() for box in self._boxes):
            raise ExpertsUnavailable("An expert worker has stopped.")
        for slot in self._slots:
            slot.set_polled(True)
        try:
            yield
        finally:
            status = int(self._failed.item())
            for slot in self._slots:
                slot.set_polled(False)
            if status:
                self._failed.zero_()
        if status:
            raise ExpertsUnavailable(f"An expert worker {FAILURES[status]}.")

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        shape = self._boxes[0].shape
        exchange.post[(len(self._peers),)](
            self._peers, self._failed, layer, len(hidden), self._workers.version,
            ids, weights, hidden,
            shape.active, shape.width, shape.ids_at, shape.weights_at, shape.hidden_at,
            num_warps=16,
        )  # fmt: skip

    def wait(self, out: Tensor) -> None:
        shape = self._boxes[0].shape
        exchange.collect[len(out), cdiv(shape.width, TILE)](
            self._peers, len(self._peers), self._failed, self._milliseconds, out,
            shape.width, shape.out_at, TILE,
            num_warps=1,
        )  # fmt: skip

    def attach(self) -> None:
        """Once the workers have loaded. It follows their restarts by itself."""
        addresses, client = list(self._workers.addresses), self._workers.client
        boxes = [Mailbox(address) for address in addresses]
        self._pinned = [Pinned(box.memory(client, LANE), self._device) for box in boxes]
        self._slots = [box.slot(client, LANE) for box in boxes]
        self._peers.copy_(torch.tensor([slot.address for slot in self._pinned]))
        self._addresses, self._boxes = addresses, boxes
