"""Moves experts between hosts without a gap. No Ray, no I/O, no clock.

An expert is loaded on its new host, then the attention workers take a new table, and only then is
it released from the old one. The workers' statuses tell a new router all that the last one knew.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moeray.cluster.hosts.assignment import Room, assign
from moeray.cluster.status import Share, Status
from moeray.workers.errors import UserError
from moeray.workers.experts.tcp.client import Table

ABSENCE_SECONDS = 30.0  # after which a host's experts go to the others, if they have room


@dataclass(frozen=True)
class Host:
    workers: Sequence[Status]  # one for each NUMA node; none while its application is being built
    leaving: bool = False

    @property
    def shares(self) -> list[Share]:
        """Its workers', if they are all ready."""
        shares = [worker.share for worker in self.workers if worker.ready and worker.share]
        return shares if len(shares) == len(self.workers) else []

    @property
    def held(self) -> frozenset[int]:
        """Without those that it is about to release."""
        parts = [share.held & share.wanted for share in self.shares]
        return frozenset.intersection(*parts) if parts else frozenset()

    @property
    def room(self) -> Room:
        """Its workers have equal slices, so the least of them sets the pace."""
        shares = self.shares
        return Room(min(s.room for s in shares), len(shares) * min(s.bandwidth for s in shares))


class Coordinator:
    def __init__(
        self, experts: int, replicas: int, identity: str, arithmetic: tuple[str, int] | None = None
    ) -> None:
        """With `arithmetic`, every host must have that instruction set and count of workers."""
        self.table = Table(0, {}, [()] * experts)
        self.error: str | None = None
        self.refusals: dict[str, str] = {}
        self._experts, self._replicas = experts, replicas
        self._identity, self._arithmetic = identity, arithmetic
        self._desired: dict[str, frozenset[int]] = {}
        self._assigned_to: dict[str, int] = {}  # the hosts' room when that was decided
        self._absent_since: dict[str, float] = {}

    def step(
        self, hosts: Mapping[str, Host], followed: Sequence[int], now: float
    ) -> dict[str, frozenset[int]]:
        """What each ready host should hold. `followed` is each attention worker's version.

        A table's version is `now` in milliseconds, so no earlier router has used it for another.
        """
        self.refusals = {name: why for name, host in hosts.items() if (why := self._refusal(host))}
        ready = {n: host for n, host in hosts.items() if host.shares and n not in self.refusals}
        absent = hosts.keys() - ready.keys() - self.refusals.keys()
        self._absent_since = {name: self._absent_since.get(name, now) for name in absent}
        held = {name: host.held for name, host in ready.items()}
        if all(now - since >= ABSENCE_SECONDS for since in self._absent_since.values()):
            self._assign({name: h.room for name, h in ready.items() if not h.leaving}, held)

        desired = {
            name: frozenset(sorted(self._desired.get(name, ()))[: host.room.experts])
            for name, host in ready.items()
        }
        loaded = all(share <= held.get(name, set()) for name, share in self._desired.items())
        serving = desired if loaded and self._desired and not self.error else held
        self._publish(ready, serving, max(followed, default=0), now)
        in_use = serving if set(followed) <= {self.table.version} else held
        return {name: desired[name] | in_use[name] for name in ready}

    def _assign(self, rooms: Mapping[str, Room], held: Mapping[str, frozenset[int]]) -> None:
        self.error = None
        sizes = {name: room.experts for name, room in rooms.items()}
        if sizes != self._assigned_to or not rooms:
            try:
                self._desired = assign(self._experts, rooms, held, self._replicas)
                self._assigned_to = sizes
            except UserError as error:
                self.error = str(error)

    def _publish(
        self,
        hosts: Mapping[str, Host],
        serving: Mapping[str, frozenset[int]],
        newest: int,
        now: float,
    ) -> None:
        names = sorted(name for name in hosts if serving[name])
        addresses = {name: hosts[name].workers[0].address for name in names}
        holders = [tuple(n for n in names if e in serving[n]) for e in range(self._experts)]
        table = self.table
        if (addresses, holders) != (table.hosts, table.holders) or newest > table.version:
            version = max(table.version + 1, newest + 1, int(1000 * now))
            self.table = Table(version, addresses, holders)

    def _refusal(self, host: Host) -> str | None:
        if not host.shares:
            return None
        if host.shares[0].identity != self._identity:
            return (
                "It has other weights, `quantize`, `experts_per_token` or `speculate` "
                "than its application."
            )
        if self._arithmetic not in (None, (host.workers[0].isa, len(host.workers))):
            assert self._arithmetic
            isa, workers = self._arithmetic
            return f"`deterministic` needs it to have `isa: {isa}` and `expert_workers: {workers}`."
        return None
