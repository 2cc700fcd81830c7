"""How far the other workers of this host have read the checkpoint."""

import time

from moeray.cluster.channels.peer import Peer
from moeray.cluster.placement import Member, Placement
from moeray.cluster.status import Status
from moeray.workers.checkpoints.convoy import END

START_SECONDS = 120  # that one waits for a worker which has not shown up


class OtherLoaders:
    def __init__(self, placement: Placement, own: Member) -> None:
        members = [*placement.of("attention"), *placement.of("expert")]
        self._peers = [Peer(member) for member in members if member != own]
        self._give_up_at = time.monotonic() + START_SECONDS

    def slowest(self) -> int:
        return min((self._position(peer.status) for peer in self._peers), default=END)

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def _position(self, status: Status) -> int:
        if status.state == "starting":
            return 0 if time.monotonic() < self._give_up_at else END
        return status.read_to if status.state in ("loading", "ready") else END
