"""An attention worker's connection to the expert hosts, whose table may change between steps."""

import time
from collections.abc import Callable

from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.staging import StageOrder
from moeray.workers.experts.tcp.client import Table, TcpExperts
from moeray.workers.models.experts import Experts
from moeray.workers.spec import ModelSpec

RETRY_SECONDS = 0.2


class ExpertHosts:
    """As `SameHostWorkers`, without mailboxes or staging for a GPU."""

    client = version = 0
    addresses = ()

    def __init__(self, spec: ModelSpec, threads: ThreadPool, report: Callable[..., None]) -> None:
        self._tcp = TcpExperts(spec, threads.invariant)
        self.experts: Experts = self._tcp.on(threads)
        self.table: Table | None = None  # any thread may set it
        self._report = report
        report(stalled=True)

    def stage(self, order: StageOrder) -> None:
        raise ExpertsUnavailable("Experts on other hosts cannot be copied to a GPU.")

    def counters(self) -> dict[str, float]:
        return self._tcp.counters()

    def refresh(self) -> bool:
        """Between steps: take the newest table, and say whether it reaches every expert."""
        if self.table:
            self._tcp.follow(self.table)
        usable = bool(self.table and self._tcp.usable)
        self._report(table_version=self._tcp.version, stalled=not usable)
        return usable

    def reconnect(self) -> None:
        if not self.refresh():
            time.sleep(RETRY_SECONDS)
            why = " ".join(self._tcp.failures.values())
            raise ExpertsUnavailable(why or "no host holds some of the experts")
