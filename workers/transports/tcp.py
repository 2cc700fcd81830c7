"""An expert host's end of the TCP channel. wire.py has the protocol."""

import contextlib
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Sequence

import numpy as np

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.expert_shard import ExpertShard
from moeray.workers.transports import mailbox, wire
from moeray.workers.transports.handshake import Gate, HostAddress
from moeray.workers.transports.team import Team
from moeray.workers.transports.wire import Channel, Refusal, Reply, Request

__all__ = ["HostAddress", "HostServer"]

UNREAD_SECONDS = 120.0  # a client may leave a reply unread while it waits for a slower host

log = logging.getLogger(__name__)


class HostServer:
    """Runs in a host's first expert worker, and answers for all of them."""

    def __init__(self, shard: ExpertShard, host: str) -> None:
        self._shard = shard
        self._team = Team(shard)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()  # their threads own them
        self._gate = Gate(host, self._admit)
        self.address = self._gate.address

    def attach(self, siblings: Sequence[mailbox.Address]) -> None:
        """The other workers' mailboxes, in the order of their slices; again after a restart."""
        self._team.attach(siblings)

    def close(self) -> None:
        self._gate.close()
        for session in list(self._sessions):
            session.close()

    def _admit(self, peer: socket.socket, proof: bytes) -> None:
        shard, channel = self._shard, Channel(peer, UNREAD_SECONDS)
        layer = max(shard.layers, default=-1)
        welcome = wire.Welcome(proof, shard.spec.hidden, shard.spec.routing.active, layer)
        channel.send(wire.message(welcome))
        self._sessions.add(Session(channel, shard, self._team))


class Session:
    """Answers one attention worker on one thread, and shows on another that it is at work."""

    def __init__(self, channel: Channel, shard: ExpertShard, team: Team) -> None:
        self._ended = threading.Event()
        self._channel, self._shard, self._team = channel, shard, team
        self._sending = threading.Lock()
        self._busy = False
        self._threads = [
            threading.Thread(target=target, name="moeray-tcp", daemon=True)
            for target in (self._serve, self._beat)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._channel.hang_up()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        try:
            # The pool would otherwise move this thread there for every call.
            os.sched_setaffinity(0, self._shard.pool.cpus[:1])
            while True:
                request = self._channel.header(Request, idle=True)
                self._busy = True
                self._send(self._answer(request))
                self._busy = False
        except OSError as error:
            log.log(logging.WARNING if self._busy else logging.DEBUG, "Lost a client: %s", error)
        finally:
            self._ended.set()
            self._channel.hang_up()

    def _answer(self, request: Request) -> list[memoryview]:
        spec, tokens = self._shard.spec, request.tokens
        if not 0 < tokens <= wire.MAX_TOKENS:
            raise wire.WireError(f"it announced {tokens} tokens")
        pairs = tokens * spec.routing.active
        payload = self._channel.floats(2 * pairs + tokens * spec.hidden)
        began = time.perf_counter()
        ids = payload[:pairs].view(np.int32).reshape(tokens, -1)
        weights = payload[pairs : 2 * pairs].reshape(tokens, -1)
        hidden = payload[2 * pairs :].reshape(tokens, -1)
        try:
            if request.layer not in self._shard.layers:
                raise ValueError("It holds no experts of that layer.")
            out = self._team.compute(request.layer, hidden, ids, weights, request.apart)
        except (ExpertsUnavailable, ValueError) as error:
            return wire.message(Refusal(request.sequence, str(error)[: wire.REASON_CHARACTERS]))
        return wire.message(Reply(request.sequence, len(out), time.perf_counter() - began), out)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while not self._ended.wait(wire.HEARTBEAT_SECONDS):
                if self._busy:
                    self._send(wire.message(wire.Heartbeat()))

    def _send(self, parts: list[memoryview]) -> None:
        with self._sending:
            self._channel.send(parts)
