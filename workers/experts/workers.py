"""What a GPU needs of the expert workers, and the same without any: inside its own process."""

from collections.abc import Sequence
from typing import Protocol

from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import Address, MailboxServer
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.staging import StageOrder, Stager
from moeray.workers.models.experts import Experts


class ExpertWorkers(Protocol):
    client: int  # this attention worker's index
    version: int  # of the placement
    experts: Experts  # on the host's arrays

    @property
    def addresses(self) -> Sequence[Address]:
        """Their mailboxes as of now; none if the transport has none."""

    def stage(self, order: StageOrder) -> None:
        """Return once every worker has written its slices, or raise ExpertsUnavailable."""


class InProcessWorker:
    client = version = 0

    def __init__(self, shard: ExpertShard) -> None:
        self._server = MailboxServer(shard, 1, self.version)
        self._stager = Stager(shard)
        self.experts: Experts = InProcessExperts(shard)
        self.addresses = [self._server.address]

    def stage(self, order: StageOrder) -> None:
        self._stager.stage(order)
