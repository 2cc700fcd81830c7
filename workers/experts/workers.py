"""What a model needs of whoever holds its routed experts."""

from collections.abc import Sequence

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import Address, MailboxServer
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.staging import StageOrder, Stager
from moeray.workers.models.experts import Experts


class ExpertWorkers:
    """At the least, they take calls on the host's arrays. Those on this host offer a GPU more."""

    client = 0  # this attention worker's index
    version = 0  # of the placement

    def __init__(self, experts: Experts, remote: bool = False) -> None:
        """`remote` ones are on other hosts: they have cores of their own, and may still load."""
        self.experts, self.remote = experts, remote

    @property
    def addresses(self) -> Sequence[Address]:
        """Their mailboxes as of now; none if the transport has none."""
        return ()

    @property
    def mailboxes(self) -> int:
        """How many `addresses` there are once they have loaded."""
        return len(self.addresses)

    @property
    def loaded(self) -> bool:
        """Whether `finish_loading` would return at once."""
        return True

    def finish_loading(self) -> None:
        """Attention's weights come first, so that a fault there shows before these have loaded."""

    def stage(self, order: StageOrder) -> None:
        """Return once every worker has written its slices, or raise ExpertsUnavailable."""
        raise ExpertsUnavailable("These experts cannot be copied to a GPU.")

    def counters(self) -> dict[str, float]:
        return {}

    def refresh(self) -> object:
        """Between steps: follow any change among them."""

    def reconnect(self) -> None:
        """After a failed step: raises ExpertsUnavailable unless every expert can be reached."""


class InProcessWorker(ExpertWorkers):
    def __init__(self, shard: ExpertShard, for_gpu: bool = False) -> None:
        super().__init__(InProcessExperts(shard))
        self._shard, self._stager = shard, Stager(shard)
        self._servers = [MailboxServer(shard, 1, self.version)] if for_gpu else []

    @property
    def addresses(self) -> Sequence[Address]:
        return [server.address for server in self._servers]

    @property
    def loaded(self) -> bool:
        return len(self._shard.held) == self._shard.spec.routing.experts

    def finish_loading(self) -> None:
        if not self.loaded:
            self._shard.hold(range(self._shard.spec.routing.experts))

    def stage(self, order: StageOrder) -> None:
        self._stager.stage(order)

    def counters(self) -> dict[str, float]:
        return self._shard.counters()
