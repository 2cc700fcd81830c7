"""An attention worker's connection to the expert hosts, whose table may change between steps."""

import time
from collections.abc import Callable

from moeray.kernels.cpu import Pool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.staging import StageOrder
from moeray.workers.experts.tcp.client import PooledExperts, Table
from moeray.workers.models.experts import Experts
from moeray.workers.spec import ModelSpec

RETRY_SECONDS = 0.2


class HostedExperts:
    """As `RemoteExperts`, without mailboxes or staging for a GPU."""

    client = version = 0
    addresses = ()

    def __init__(self, spec: ModelSpec, pool: Pool, report: Callable[..., None]) -> None:
        self._pooled = PooledExperts(spec, pool.invariant)
        self.experts: Experts = self._pooled.on(pool)
        self.table: Table | None = None  # any thread may set it
        self._report = report
        report(stalled=True)

    def stage(self, order: StageOrder) -> None:
        raise ExpertsUnavailable("Experts on other hosts cannot be copied to a GPU.")

    def counters(self) -> dict[str, float]:
        return self._pooled.counters()

    def refresh(self) -> bool:
        """Between steps: take the newest table, and say whether it reaches every expert."""
        if self.table:
            self._pooled.follow(self.table)
        usable = bool(self.table and self._pooled.usable)
        self._report(table_version=self._pooled.version, stalled=not usable)
        return usable

    def reconnect(self) -> None:
        if not self.refresh():
            time.sleep(RETRY_SECONDS)
            why = " ".join(self._pooled.failures.values())
            raise ExpertsUnavailable(why or "no host holds some of the experts")
