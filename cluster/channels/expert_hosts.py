"""An attention worker's connection to the expert hosts, whose table may change between steps."""

import time
from collections.abc import Callable
from functools import cached_property

from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsLoading, ExpertsUnavailable
from moeray.workers.experts.mailbox import Address, MailboxServer, mailbox_for_gpu
from moeray.workers.experts.tcp.client import Table, TcpExperts
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.spec import ModelSpec

RETRY_SECONDS = 0.2


class ExpertHosts(ExpertWorkers):
    def __init__(self, spec: ModelSpec, threads: ThreadPool, report: Callable[..., None]) -> None:
        self._tcp = TcpExperts(spec, threads.invariant)
        super().__init__(self._tcp.on(threads), remote=True)
        self.table: Table | None = None  # any thread may set it
        self.advancing = False  # the same: a host has loaded more since the last `reconnect`
        self._report, self._threads = report, threads
        report(stalled=True)

    @property
    def addresses(self) -> list[Address]:
        return [self._for_gpus.address]

    @cached_property
    def _for_gpus(self) -> MailboxServer:
        return mailbox_for_gpu(self._tcp.forwarder(self._threads), self.version)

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
            advancing, self.advancing = self.advancing, False
            error = ExpertsLoading if advancing else ExpertsUnavailable
            raise error(why or "no host holds some of the experts")
