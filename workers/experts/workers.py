"""What a model needs of whoever holds its routed experts."""

from collections.abc import Sequence

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import Address, mailbox_for_gpu
from moeray.workers.experts.shard import Shard
from moeray.workers.experts.staging import Line, Stager
from moeray.workers.models.experts import Experts


class ExpertWorkers:
    """At the least, they take calls on the host's arrays. A GPU needs more."""

    version = 0  # of the placement

    def __init__(self, experts: Experts, remote: bool = False) -> None:
        """`remote` ones are on other hosts: they have cores of their own, and may still load."""
        self.experts, self.remote = experts, remote

    @property
    def addresses(self) -> Sequence[Address]:
        """Their mailboxes for this attention worker's GPUs, as of now."""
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

    def open_line(self, worker: int, line: Line) -> None:
        """Have that one of `addresses` take orders for a ring, or raise ExpertsUnavailable."""
        raise ExpertsUnavailable("These experts cannot be copied to a GPU.")

    def counters(self) -> dict[str, float]:
        return {}

    def refresh(self) -> object:
        """Between steps: follow any change among them."""

    def reconnect(self) -> None:
        """After a failed step: raises ExpertsUnavailable unless every expert can be reached."""


class InProcessWorker(ExpertWorkers):
    def __init__(self, shard: Shard, for_gpu: bool = False) -> None:
        super().__init__(InProcessExperts(shard))
        self._shard, self._stager = shard, Stager(shard)
        self._servers = [mailbox_for_gpu(shard, self.version)] if for_gpu else []

    @property
    def addresses(self) -> Sequence[Address]:
        return [server.address for server in self._servers]

    @property
    def loaded(self) -> bool:
        return self._shard.loaded

    def finish_loading(self) -> None:
        if not self.loaded:
            self._shard.load()

    def open_line(self, worker: int, line: Line) -> None:
        self._stager.open(line)

    def counters(self) -> dict[str, float]:
        return self._shard.counters()
