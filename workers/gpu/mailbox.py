"""Reaching the expert workers from the GPU itself: the host neither copies nor waits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from triton import cdiv

from moeray.kernels.gpu import exchange
from moeray.kernels.gpu.experts import Routed
from moeray.workers.errors import ExpertsUnavailable, Unreadable
from moeray.workers.experts.mailbox import TIMEOUT_SECONDS, Address, Mailbox
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.pinned import Pinned

DEADLINE_SECONDS = 10.0  # beyond the time that a call should take
TILE, LONG_TILE = 512, 2048
FAILURES = {
    exchange.LATE.value: "missed its deadline",
    1: "holds another version of the placement",
    2: "refused the layer or an expert id",
}
UNREADABLE = 3


class GpuMailbox:
    """An `Experts`, inside `polled`. Graphs find the slots through a table on the device."""

    def __init__(self, workers: ExpertWorkers, device: torch.device) -> None:
        self._workers, self._device = workers, device
        self._streams = torch.get_device_module(device)
        self._side = self._streams.Stream(priority=-1)
        self._peers = torch.zeros(workers.mailboxes, dtype=torch.int64, device=device)
        self._failed = torch.zeros(1, dtype=torch.int32, device=device)
        self._addresses: Sequence[Address] = ()

    @contextmanager
    def polled(self) -> Iterator[None]:
        """One step, which has finished by the end. Raises if any of its sums is void."""
        if self._workers.addresses != self._addresses:
            self.attach()
        if not all(box.is_served() for box in self._boxes):
            raise ExpertsUnavailable("An expert worker has stopped.")
        for slot in self._slots:
            slot.set_polled(True)
        try:
            yield
        finally:
            try:
                self.check()
            finally:
                for slot in self._slots:
                    slot.set_polled(False)

    def check(self) -> None:
        """Waits for the GPU, and raises if any sum so far is void."""
        self.join()
        if status := int(self._failed.item()):
            self._failed.zero_()
            if status == UNREADABLE:
                raise Unreadable(
                    "An expert could not be read from the disk. The server's log says why."
                )
            if self._workers.remote:
                raise ExpertsUnavailable("An expert host is not answering.")
            raise ExpertsUnavailable(f"An expert worker {FAILURES[status]}.")

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._post(layer, len(hidden), ids, weights, hidden)

    def wait(self, out: Tensor, seconds: float = 0) -> None:
        """`seconds` is how long the answer should take."""
        if self._workers.remote:  # whose client notices a dead host by itself, and answers
            seconds = TIMEOUT_SECONDS
        shape, milliseconds = self._boxes[0].shape, round(1000 * (DEADLINE_SECONDS + seconds))
        exchange.collect[len(out), cdiv(out.shape[1], TILE)](
            self._peers, len(self._peers), self._failed, milliseconds, out,
            shape.width, shape.out_at, TILE,
            num_warps=1,
        )  # fmt: skip

    def relay(self, layer: int, batch: Routed, rows: Tensor, out: Tensor, seconds: float) -> None:
        """The sums of those `rows`, on a stream of its own. All is borrowed until `join`."""
        shape, peers = self._boxes[0].shape, len(self._peers)
        tiles = cdiv(shape.width, LONG_TILE)
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            for own, sums in zip(rows.split(shape.tokens), out.split(shape.tokens), strict=True):
                exchange.send[len(own), tiles, peers](
                    self._peers, self._failed, own, batch.ids, batch.weights, batch.hidden,
                    shape.active, shape.width, shape.ids_at, shape.weights_at, shape.hidden_at,
                    LONG_TILE,
                )  # fmt: skip
                self._post(layer, len(own))
                self.wait(sums[:1, :1], seconds)  # one program spins, and leaves the rest free
                exchange.fetch[len(own), tiles](
                    self._peers, peers, self._failed, sums, shape.width, shape.out_at, LONG_TILE
                )

    def join(self) -> None:
        self._streams.current_stream(self._device).wait_stream(self._side)

    def attach(self) -> None:
        """Once the workers have loaded. It follows their restarts by itself."""
        addresses = self._workers.addresses
        boxes = [Mailbox(address) for address in addresses]
        self._pinned = [Pinned(box.memory(0, 0), self._device) for box in boxes]
        self._slots = [box.slot(0, 0) for box in boxes]
        self._peers.copy_(torch.tensor([slot.address for slot in self._pinned]))
        self._addresses, self._boxes = addresses, boxes

    def _post(
        self,
        layer: int,
        tokens: int,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> None:
        shape = self._boxes[0].shape
        exchange.post[(len(self._peers),)](
            self._peers, self._failed, layer, tokens, self._workers.version,
            ids, weights, hidden,
            shape.active, shape.width, shape.ids_at, shape.weights_at, shape.hidden_at,
            num_warps=16,
        )  # fmt: skip
