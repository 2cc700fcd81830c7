"""Finds the expert hosts among Serve's applications, and carries out the coordinator's word."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from ray import serve

from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.cluster.hosts.coordinator import Coordinator, Host
from moeray.cluster.placement import HOST_WORKER_PREFIX, Member
from moeray.cluster.status import LoadWatch

TICK_SECONDS = 0.5
TICKS_PER_LOOK = 4  # at Serve's list of applications

log = logging.getLogger("ray.serve")


class HostWatcher:
    def __init__(self, coordinator: Coordinator, attention: Callable[[], Sequence[Peer]]) -> None:
        self.coordinator = coordinator
        self._attention = attention
        self._own = serve.get_replica_context().app_name
        self._workers: dict[str, list[Peer]] = {}
        self._leaving: set[str] = set()
        self._loads = LoadWatch()
        threading.Thread(target=self._watch, name="hosts", daemon=True).start()

    def peers(self) -> list[Peer]:
        return [peer for peers in self._ours().values() for peer in peers]

    def _watch(self) -> None:
        for work in itertools.cycle([self._look, *[self._tick] * TICKS_PER_LOOK]):
            try:
                work()
            except Exception:  # attention workers keep their table meanwhile
                log.exception("The expert hosts could not be attended to")
            time.sleep(TICK_SECONDS)

    def _look(self) -> None:
        applications, workers = serve.status().applications, {}
        for name, application in applications.items():
            count = sum(d.startswith(HOST_WORKER_PREFIX) for d in application.deployments)
            # One that is still being built may turn out to be a host.
            if count or (not application.deployments and application.status == "DEPLOYING"):
                members = (
                    Member(role="expert", index=i, count=count, hosted=True, app=name)
                    for i in range(count)
                )
                known = self._workers.get(name, [])
                keeps = len(known) == count or (known and application.status == "DELETING")
                workers[name] = known if keeps else [Peer(member) for member in members]
        for name, peers in self._workers.items():
            for peer in peers if workers.get(name) is not peers else ():
                peer.close()
        self._leaving = {name for name in workers if applications[name].status == "DELETING"}
        self._workers = workers

    def _ours(self) -> dict[str, list[Peer]]:
        return {
            name: peers
            for name, peers in self._workers.items()
            if all(share.serves == self._own for peer in peers if (share := peer.status.share))
        }

    def _tick(self) -> None:
        ours, attention = self._ours(), [peer for peer in self._attention() if peer.status.ready]
        hosts = {
            n: Host([p.status for p in peers], n in self._leaving) for n, peers in ours.items()
        }
        followed = [peer.status.table_version for peer in attention]
        wanted = self.coordinator.step(hosts, followed, time.monotonic())
        advancing = self._loads.look({peer.member.name: peer.status for peer in self.peers()})
        for peer in attention:
            if advancing and peer.status.stalled:
                _tell(peer, "keep_waiting")
            if peer.status.table_version != self.coordinator.table.version:
                _tell(peer, "follow", self.coordinator.table)
        for name, experts in wanted.items():
            for peer in ours[name]:
                share = peer.status.share
                # A leaving host stays only as long as it keeps hearing that it is needed.
                if name in self._leaving or (share and share.wanted != experts):
                    _tell(peer, "hold", experts)


def _tell(peer: Peer, method: str, *args: object) -> None:
    """Its status shows whether it heard. If not, the next tick tells it again."""
    with contextlib.suppress(Unreachable):
        peer.call(method, *args, timeout=TICK_SECONDS)
