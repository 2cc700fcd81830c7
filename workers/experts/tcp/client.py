"""Experts that are spread over hosts. csrc/transport/tcp_client.h does the work."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import Tensor
from moeray.workers.experts.tcp.handshake import HostAddress
from moeray.workers.experts.tcp.link import HostLink
from moeray.workers.models.experts import Pipelined
from moeray.workers.spec import ModelSpec

COUNTERS = (
    "tcp_calls",
    "tcp_sent_bytes",
    "tcp_received_bytes",
    "expert_wait_seconds",
    "transport_seconds",
)


@dataclass(frozen=True)
class Table:
    version: int
    hosts: Mapping[str, HostAddress]
    holders: Sequence[Sequence[str]]  # by expert. A name that `hosts` lacks counts as failing.


@dataclass
class Forwarder:
    """An `Answering`: through a mailbox on this host, a GPU reaches the others."""

    spec: ModelSpec
    threads: ThreadPool
    native: "_native.TcpClient"


class Calls:
    """A `Pipelined` on the host's arrays. With `threads`, a recorded step needs no Python."""

    def __init__(self, client: "_native.TcpClient", threads: ThreadPool | None) -> None:
        self._client, self._threads = client, threads

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._client.submit(self._threads, layer, hidden, ids, weights, False)

    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._client.submit(self._threads, layer, hidden, ids, weights, True)

    def wait(self, out: Tensor) -> None:
        self._client.wait(self._threads, out)


class TcpExperts(Calls):
    """A failing host voids the call that finds it out, and is left out until it answers again.

    If `invariant`, a token's bits do not depend on which host holds or serves an expert, provided
    that all hosts have the same count of workers and the same kernels.
    """

    def __init__(self, spec: ModelSpec, invariant: bool) -> None:
        shape = _native.RequestShape(spec.hidden, spec.routing.active)
        super().__init__(_native.TcpClient(shape, invariant), None)
        self._spec = spec
        self._table = Table(-1, {}, [()] * spec.routing.experts)
        self._client.follow([], [[]] * spec.routing.experts)
        self._links: dict[str, HostLink] = {}
        self.close = weakref.finalize(self._client, _close_all, self._links)

    def on(self, threads: ThreadPool) -> Pipelined:
        """The same experts, for the steps of a decoder on `threads`."""
        return Calls(self._client, threads)

    def forwarder(self, threads: ThreadPool) -> Forwarder:
        return Forwarder(self._spec, threads, self._client)

    @property
    def version(self) -> int:
        """Of the table in use; -1 before the first."""
        return self._table.version

    @property
    def usable(self) -> bool:
        """Every expert has a holder that is not known to be failing. Any thread may ask."""
        return not any(map(set(self.failures).issuperset, self._table.holders))

    @property
    def failures(self) -> dict[str, str]:
        """Why each failing host is left out. Any thread may ask."""
        links = self._links.copy()
        return {name: link.native.failure for name, link in links.items() if link.native.failing}

    def counters(self) -> dict[str, float]:
        return dict(zip(COUNTERS, self._client.counters(), strict=True))

    def follow(self, table: Table) -> None:
        """Between steps. It keeps the connections that still apply, and waits for no new one."""
        if table == self._table:
            return
        if len(table.holders) != self._spec.routing.experts:
            raise ValueError("A table must name the holders of every expert.")
        held: dict[str, list[int]] = {}
        for expert, holders in enumerate(table.holders):
            for name in holders:
                held.setdefault(name, []).append(expert)
        for name, link in list(self._links.items()):
            if name not in held or table.hosts.get(name) != link.address:
                self._links.pop(name).close()
        for name, experts in held.items():
            if name not in self._links:
                self._links[name] = HostLink(name, table.hosts.get(name), self._spec, experts)
            self._links[name].experts = experts
        places = {name: place for place, name in enumerate(held)}
        self._client.follow(
            [self._links[name].native for name in held],
            [[places[name] for name in holders] for holders in table.holders],
        )
        self._table = table


def _close_all(links: Mapping[str, HostLink]) -> None:
    for link in links.values():
        link.close()
