"""An expert host's end of the TCP channel. Once a peer is admitted, native threads answer it."""

import socket
from collections.abc import Sequence

from moeray.kernels import _native
from moeray.workers.experts import mailbox
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.tcp import wire
from moeray.workers.experts.tcp.handshake import Gate

UNREAD_SECONDS = 120.0  # a client may leave a reply unread while it attends


class HostServer:
    """Runs in a host's first expert worker, and answers for all of them.

    Unless it `shares_cores` with attention, both ends stay awake while they wait.
    """

    def __init__(self, shard: ExpertShard, host: str, shares_cores: bool = True) -> None:
        self._shard, self._shares_cores = shard, shares_cores
        self._team = _native.Team(shard.threads, shard.native, shard.share.count)
        self._sessions: list[_native.Session] = []
        self._gate = Gate(host, self._admit)
        self.address = self._gate.address

    def attach(self, siblings: Sequence[mailbox.Address]) -> None:
        """The other workers' mailboxes, in the order of their slices; again after a restart."""
        boxes = [mailbox.Mailbox(address) for address in siblings]
        lanes = [
            [(box.slot(0, lane), box.file, box) for box in boxes]
            for lane in range(mailbox.SLOTS_PER_CLIENT)
        ]
        shared = any(cpu in self._shard.threads.cpus for each in siblings for cpu in each.cpus)
        self._team.attach(lanes, shared, mailbox.TIMEOUT_SECONDS)

    def close(self) -> None:
        self._gate.close()
        while self._sessions:
            self._sessions.pop().close()

    def _admit(self, peer: socket.socket, proof: bytes) -> None:
        shape = self._shard.spec.hidden, self._shard.spec.routing.active
        layer = max(self._shard.layers, default=0)
        peer.sendall(wire.encode(wire.Welcome(proof, *shape, layer, self._shares_cores)))
        session = _native.Session(
            wire.hand_over(peer, UNREAD_SECONDS),
            self._team,
            _native.RequestShape(*shape),
            self._shares_cores,
            wire.SILENCE_SECONDS / wire.HEARTBEATS,
        )
        self._sessions = [session, *(each for each in self._sessions if not each.ended)]
