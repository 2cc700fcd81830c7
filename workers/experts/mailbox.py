"""Experts on this host, through shared memory. csrc/transport/mailbox.h has the protocol."""

import fcntl
import math
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import Tensor
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.machine.memory import shared_file
from moeray.workers.models.experts import Experts
from moeray.workers.models.step import USUAL_STEP
from moeray.workers.spec import ModelSpec

SLOTS_PER_CLIENT = 2
SLOT_ACTIVATION_BYTES = 8 << 20
RELAY_TOKENS = 1024  # the most that go from a GPU to the expert workers at once
EXPERT_TOKENS = 96  # with that many, one pass over an expert's weights is as full as it can be
LARGEST_BATCH = 8192
LARGE_SLOTS_BYTES = 1_450_000_000  # what KV blocks leave of an object store of 2 GB
TIMEOUT_SECONDS = 120.0  # for a worker that is stuck; a dead or frozen one is noticed sooner


@dataclass(frozen=True)
class Address:
    """The memory has no name in the file system, so it cannot outlive its processes."""

    path: str
    name: str  # tells a restarted worker from one that had the same process id
    tokens: int
    width: int
    active: int
    cpus: tuple[int, ...]  # that the worker computes on


class Mailbox:
    """A mapping of one expert worker's slots."""

    def __init__(self, address: Address) -> None:
        try:
            self.file = os.open(address.path, os.O_RDWR)
        except OSError as error:
            raise ExpertsUnavailable(f"An expert worker's mailbox is gone: {error}") from error
        weakref.finalize(self, os.close, self.file)
        if address.name not in os.readlink(f"/proc/self/fd/{self.file}"):
            raise ExpertsUnavailable("An expert worker's mailbox is gone.")
        self.shape = _native.SlotShape(address.tokens, address.width, address.active)
        memory = np.frombuffer(mmap.mmap(self.file, 0), np.uint8)
        self._slots = memory.reshape(-1, SLOTS_PER_CLIENT, _whole_pages(self.shape.bytes))

    def is_served(self) -> bool:
        return _native.server_lives(self.file)

    def memory(self, client: int, lane: int) -> NDArray[np.uint8]:
        """One slot's bytes, which start on a page."""
        return self._slots[client, lane, : self.shape.bytes]

    def slot(self, client: int, lane: int) -> "_native.Slot":
        return _native.Slot(self.memory(client, lane), self.shape)


def slot_tokens(spec: ModelSpec) -> int:
    return min(SLOT_ACTIVATION_BYTES // (4 * spec.hidden), 4096)


def token_bytes(spec: ModelSpec) -> int:
    """Of a slot: a token's input, choices and sum."""
    return 8 * (spec.hidden + spec.routing.active)


def largest_batch(spec: ModelSpec, large_slots: int = 0) -> int:
    """From attention on a CPU, which has a large slot for each pair of workers, if any.

    It depends on no setting of attention's, so that such a change restarts no expert worker.
    """
    useful = EXPERT_TOKENS * spec.routing.experts / max(spec.routing.active, 1)
    room = LARGE_SLOTS_BYTES // (large_slots * token_bytes(spec)) if large_slots else LARGEST_BATCH
    steps = min(math.ceil(useful / USUAL_STEP), min(room, LARGEST_BATCH) // USUAL_STEP)
    return USUAL_STEP * max(steps, 1)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Answering(Protocol):
    """What a mailbox's calls go to: a shard, or a client of other hosts."""

    spec: ModelSpec
    threads: ThreadPool

    @property
    def native(self) -> "_native.Shard | _native.Pager | _native.TcpClient": ...


class MailboxServer:
    def __init__(
        self, shard: Answering, clients: int, placement: int, tokens: int | None = None
    ) -> None:
        """A slot holds `tokens`. Its memory costs nothing until it is used."""
        width, active = shard.spec.hidden, shard.spec.routing.active
        tokens = tokens or slot_tokens(shard.spec)
        slot_bytes = _whole_pages(_native.SlotShape(tokens, width, active).bytes)
        name = f"moeray-mailbox-{secrets.token_hex(8)}"
        self._file = os.fdopen(shared_file(name), "rb+", buffering=0)
        self._file.truncate(clients * SLOTS_PER_CLIENT * slot_bytes)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.address = Address(path, name, tokens, width, active, tuple(shard.threads.cpus))
        mailbox = Mailbox(self.address)
        self._shard, self._placement = shard, placement
        self._servers: list[_native.SlotServer] = []
        for client, lane in product(range(clients), range(SLOTS_PER_CLIENT)):
            self.serve(mailbox.slot(client, lane))

    def serve(self, slot: "_native.Slot") -> None:
        """Also one that lies elsewhere. The slots take turns at the threads."""
        shard = self._shard
        self._servers.append(_native.SlotServer(slot, self._placement, shard.threads, shard.native))

    def close(self) -> None:
        self._servers.clear()
        self._file.close()


def mailbox_for_gpu(experts: Answering, placement: int) -> MailboxServer:
    """The cards of one attention worker take turns at its first slot."""
    return MailboxServer(experts, 1, placement, RELAY_TOKENS)


class MailboxExperts:
    """An `Experts`. Batches that do not fit a slot go to `large`, which is native too."""

    def __init__(
        self,
        addresses: Sequence[Address],
        client: int,
        placement: int,
        threads: ThreadPool,
        shares_cores: bool,
        large: Experts | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self._client, self._cpu = client, threads.cpus[0]
        self._native = _native.MailboxClient(threads, placement, shares_cores, timeout)
        self._large = large or self._native
        self._slot_tokens = 0
        if addresses:
            self.attach(addresses)

    def counters(self) -> dict[str, float]:
        """Without the batches that went to `large`."""
        return {
            "mailbox_calls": self._native.calls,
            "expert_wait_seconds": self._native.wait_seconds,
            "transport_seconds": self._native.transport_seconds,
        }

    def attach(self, addresses: Sequence[Address], slots: Sequence["_native.Slot"] = ()) -> None:
        """Between steps: follow workers that have restarted.

        With `slots` that lie elsewhere, a worker's mailbox only tells whether it lives.
        """
        boxes = [Mailbox(address) for address in addresses]
        slots = slots or [box.slot(self._client, 0) for box in boxes]
        self._slot_tokens = min(address.tokens for address in addresses)
        self._native.attach(
            [(slot, box.file, box) for slot, box in zip(slots, boxes, strict=True)],
            [self._cpu in address.cpus for address in addresses],
        )

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._carrier(hidden).submit(layer, hidden, ids, weights)

    def wait(self, out: Tensor) -> None:
        self._carrier(out).wait(out)

    def _carrier(self, batch: Tensor) -> Experts:
        return self._native if len(batch) <= self._slot_tokens else self._large
