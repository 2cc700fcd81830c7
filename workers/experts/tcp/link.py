"""Keeping an attention worker connected to one expert host."""

import logging
import socket
import threading
from collections.abc import Sequence

import numpy as np

from moeray.kernels import _native
from moeray.workers.experts.tcp import wire
from moeray.workers.experts.tcp.handshake import HostAddress, introduce
from moeray.workers.experts.tcp.wire import Header, WireError
from moeray.workers.spec import ModelSpec

RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)


class HostLink:
    """It connects on a thread of its own, and again whenever `native` is failing."""

    def __init__(
        self, name: str, address: HostAddress | None, spec: ModelSpec, experts: Sequence[int]
    ) -> None:
        self.address = address
        self.experts = experts  # that the host should hold
        self._name = f"{name} ({address.host}:{address.port})" if address else name
        self.native = _native.Link(self._name, wire.SILENCE_SECONDS)
        self._spec = spec
        self._closed = threading.Event()
        if address:
            threading.Thread(None, self._keep, "moeray-link", [address], daemon=True).start()
        else:
            self.native.fail("it has no address")

    def close(self) -> None:
        self._closed.set()
        self.native.fail("it has left the table")

    def _keep(self, address: HostAddress) -> None:
        self._connect(address)
        while not self._closed.wait(RETRY_SECONDS):
            if self.native.failing:
                self._connect(address)

    def _connect(self, address: HostAddress) -> None:
        try:
            place = address.host, address.port
            with socket.create_connection(place, wire.SILENCE_SECONDS) as peer:
                welcome = introduce(peer, address.secret, wire.Welcome)
                if (welcome.width, welcome.active) != (
                    self._spec.hidden,
                    self._spec.routing.active,
                ):
                    raise WireError("it serves another model")
                if self.native.failing:
                    self._probe(peer, welcome.layer)
                    log.info("Expert host %s answers again.", self._name)
                self.native.connect(wire.hand_over(peer), welcome.shares_cores)
        except OSError as error:
            self.native.fail(str(error))

    def _probe(self, peer: socket.socket, layer: int) -> None:
        """Only a real call shows that every worker of the host lives and holds its experts."""
        experts, width, active = self.experts, self._spec.hidden, self._spec.routing.active
        tokens = -(-len(experts) // active)
        ids = np.resize(experts, (tokens, active)).astype(np.int32)
        zeros = bytes(4 * tokens * (active + width))
        peer.sendall(wire.encode(Header(wire.REQUEST, 0, layer, tokens)) + ids.tobytes() + zeros)
        while (reply := wire.decode(wire.receive(peer), Header)).kind == wire.HEARTBEAT:
            if self._closed.is_set():
                break
        if (reply.kind, reply.rows) != (wire.REPLY, tokens):
            raise WireError(f"it refused a trial call. {reply.reason}")
        wire.receive(peer, 4 * tokens * width)
