"""An expert worker: one slice of every routed expert."""

import time
from collections.abc import Sequence
from typing import Any

from moeray.cluster.roles.worker import Worker
from moeray.cluster.settings import Settings
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.mailbox import MailboxServer
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.staging import StageOrder, Stager


class ExpertWorker(Worker):
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        layers: Sequence[int],
        checkpoint_bytes: int,
    ) -> None:
        super().__init__(checkpoint_bytes)
        self._settings = settings
        self._checkpoint = checkpoint
        self._layers = layers

    def start(self) -> None:
        threads = ThreadPool(self.member.cpus, self._settings.isa, self._settings.deterministic)
        self.update(isa=threads.isa)
        self._shard = shard = ExpertShard(
            self._checkpoint,
            threads,
            self.member.index,
            self.member.count,
            self._settings.quantize,
            self.count_loaded,
            self._layers,
        )
        self._checkpoint.require_unchanged()  # last, since a load can take many minutes
        self._stager = Stager(shard)
        clients = len(self.placement.of("attention"))
        self._mailbox = MailboxServer(shard, clients, self.placement.version)
        self.update(address=self._mailbox.address)

    def compute(self, layer: int, batch: tuple[Any, Any, Any]) -> tuple[Any, float]:
        """This slice's sums, and the seconds that they took."""
        began = time.monotonic()
        return self._mailbox.compute(layer, *batch), time.monotonic() - began

    def counters(self) -> dict[str, float]:
        return super().counters() | self._shard.counters()

    def stage(self, order: StageOrder) -> None:
        self._stager.stage(order)
