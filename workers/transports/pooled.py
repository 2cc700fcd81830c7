"""Experts that are spread over hosts, each reached by TCP."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.models.spec import ModelSpec
from moeray.workers.transports import wire
from moeray.workers.transports.dispatch import assign
from moeray.workers.transports.handshake import HostAddress
from moeray.workers.transports.host_link import Answer, Call, Connection, HostLink
from moeray.workers.transports.wire import Floats, Ids


@dataclass(frozen=True)
class Table:
    version: int
    hosts: Mapping[str, HostAddress]
    holders: Sequence[Sequence[str]]  # by expert. A name that `hosts` lacks counts as failing.


@dataclass(frozen=True, slots=True)
class Share:
    """One host's part of an open call."""

    link: HostLink
    connection: Connection
    call: Call
    tokens: NDArray[np.intp]
    ids: Ids  # of those tokens, and negative where another host serves


class PooledExperts:
    """A `Pipelined` on the host's arrays.

    If `invariant`, hosts return a row per token-expert pair, and a token's rows are added here in
    the order of its choices. Its bits then do not depend on which host holds or serves an expert,
    provided that all hosts have the same count of workers and the same kernels.
    """

    def __init__(self, spec: ModelSpec, invariant: bool) -> None:
        self._spec, self._invariant = spec, invariant
        self._table = Table(-1, {}, [()] * spec.routing.experts)
        self._links: dict[str, HostLink] = {}
        self._absent: set[str] = set()  # holders that have no address
        self._open: deque[tuple[list[Share], float]] = deque()  # each with when it was sent
        self._last_answered = 0.0
        self._calls = self._sent_bytes = self._received_bytes = 0
        self._wait_seconds = self._transport_seconds = 0.0
        self.close = weakref.finalize(self, _close_all, self._links)

    @property
    def version(self) -> int:
        """Of the table in use; -1 before the first."""
        return self._table.version

    @property
    def usable(self) -> bool:
        """Every expert has a holder that is not known to be failing. Any thread may ask."""
        failing = self._failing()
        return not any(map(failing.issuperset, self._table.holders))

    @property
    def failures(self) -> dict[str, str]:
        """Why each failing host is left out. Any thread may ask."""
        links = list(self._links.values())
        return {link.name: failure for link in links if (failure := link.failure)}

    def counters(self) -> dict[str, float]:
        return {
            "tcp_calls": self._calls,
            "tcp_sent_bytes": self._sent_bytes,
            "tcp_received_bytes": self._received_bytes,
            "expert_wait_seconds": self._wait_seconds,
            "transport_seconds": self._transport_seconds,
        }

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
            if name in self._links:
                self._links[name].experts = experts
            elif name in table.hosts:
                self._links[name] = HostLink(name, table.hosts[name], self._spec, experts)
        self._table, self._absent = table, held.keys() - table.hosts.keys()

    def submit(self, layer: int, hidden: Floats, ids: Ids, weights: Floats) -> None:
        self._open.clear()
        self.enqueue(layer, hidden, ids, weights)

    def enqueue(self, layer: int, hidden: Floats, ids: Ids, weights: Floats) -> None:
        began = time.perf_counter()
        self._check(hidden, ids, weights)
        shares = []
        for name, theirs in self._divide(ids).items():
            tokens = (theirs.max(axis=1) >= 0).nonzero()[0]
            rows = tokens if len(tokens) < len(ids) else slice(None)
            link, own_ids = self._links[name], np.ascontiguousarray(theirs[rows])
            inputs = (
                np.ascontiguousarray(hidden[rows]),
                own_ids,
                np.ascontiguousarray(weights[rows]),
            )
            connection = link.connection()
            try:
                call = connection.start(layer, *inputs, self._invariant)
            except OSError as error:
                raise link.fail(connection, error) from error
            shares.append(Share(link, connection, call, tokens, own_ids))
            self._sent_bytes += call.sent_bytes
        self._calls += 1
        sent = time.perf_counter()
        self._open.append((shares, sent))
        self._wait_seconds += sent - began
        self._transport_seconds += sent - began

    def wait(self, out: Floats) -> None:
        began = time.perf_counter()
        shares, sent = self._open.popleft()
        answers = [self._answer(share) for share in shares]
        if self._invariant:
            _add_pairs(shares, answers, out)
        else:
            _add_sums(shares, answers, out)
        # The hosts began once they had this call and were done with the one before it.
        longest = max((answer.seconds for answer in answers), default=0.0)
        computed = max(sent, self._last_answered) + longest
        self._last_answered = ended = time.perf_counter()
        self._wait_seconds += ended - began
        self._transport_seconds += max(0.0, ended - max(began, computed))

    def _failing(self) -> set[str]:
        return self._absent.union(self.failures)

    def _check(self, hidden: Floats, ids: Ids, weights: Floats) -> None:
        tokens, spec = len(hidden), self._spec
        if not (
            tokens <= wire.MAX_TOKENS
            and hidden.shape == (tokens, spec.hidden)
            and ids.shape == weights.shape == (tokens, spec.routing.active)
            and (hidden.dtype, ids.dtype, weights.dtype) == (np.float32, np.int32, np.float32)
        ):
            raise ValueError("The request does not fit the model, or has too many tokens.")

    def _divide(self, ids: Ids) -> dict[str, Ids]:
        """For each host that has work, `ids` without those that others serve."""
        holders = self._table.holders
        pairs = {id: count for id, count in Counter(ids.ravel().tolist()).items() if id >= 0}
        if pairs and max(pairs) >= len(holders):
            raise ValueError("An expert id is out of range.")
        try:
            assigned = assign(pairs, holders, self._failing(), self._calls)
        except ExpertsUnavailable as error:
            raise ExpertsUnavailable(" ".join([str(error), *self.failures.values()])) from None
        divided = {}
        for name, experts in assigned.items():
            kept = np.full(len(holders) + 1, -1, np.int32)  # one further on, for negative ids
            kept[1:][experts] = experts
            divided[name] = kept.take(ids + 1, mode="clip")
        return divided

    def _answer(self, share: Share) -> Answer:
        try:
            answer = share.connection.finish(share.call)
        except OSError as error:
            raise share.link.fail(share.connection, error) from error
        self._received_bytes += wire.HEADER_BYTES + answer.rows.nbytes
        return answer


def _add_sums(shares: list[Share], answers: list[Answer], out: Floats) -> None:
    out.fill(0)
    for share, answer in zip(shares, answers, strict=True):
        if len(share.tokens) == len(out):
            out += answer.rows
        else:  # row by row, since indexing by an array would copy them twice
            for token, row in zip(share.tokens.tolist(), answer.rows, strict=True):
                out[token] += row


def _add_pairs(shares: list[Share], answers: list[Answer], out: Floats) -> None:
    rows: dict[tuple[int, int], Floats] = {}  # by token and choice
    for share, answer in zip(shares, answers, strict=True):
        places, choices = np.divmod(wire.pairs_by_expert(share.ids), share.ids.shape[1])
        pairs = zip(share.tokens[places].tolist(), choices.tolist(), strict=True)
        rows.update(zip(pairs, answer.rows, strict=True))
    out.fill(0)
    for pair in sorted(rows):
        out[pair[0]] += rows[pair]


def _close_all(links: Mapping[str, HostLink]) -> None:
    for link in links.values():
        link.close()
