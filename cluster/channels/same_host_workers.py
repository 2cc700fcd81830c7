"""An attention worker's connection to the expert workers, which outlives their restarts."""

import time
from contextlib import suppress
from typing import Any

from moeray.cluster.channels.object_refs import stored_slots
from moeray.cluster.channels.peer import Peer, Unreachable
from moeray.cluster.placement import Member, Placement
from moeray.cluster.status import LoadWatch
from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsLoading, ExpertsUnavailable
from moeray.workers.experts.mailbox import Address, MailboxExperts
from moeray.workers.experts.staging import STAGE_SECONDS, Line
from moeray.workers.experts.workers import ExpertWorkers

RETRY_SECONDS = 0.2


class SameHostWorkers(ExpertWorkers):
    def __init__(
        self,
        placement: Placement,
        member: Member,
        threads: ThreadPool,
        use_mailbox: bool,
    ) -> None:
        self._client, self.version = member.index, placement.version
        self._peers = [Peer(expert) for expert in placement.of("expert")]
        own = member.index, placement.version, threads, placement.shares_cores(member)
        self._object_refs = MailboxExperts([], *own)
        self._mailbox = MailboxExperts([], *own, large=self._object_refs)
        self._attached: list[Any] = []
        self._for_gpus: list[Address] = []
        self._loads = LoadWatch()
        super().__init__(self._mailbox if use_mailbox else self._object_refs)

    @property
    def addresses(self) -> list[Address]:
        if not self._for_gpus:
            self._for_gpus = [_call(peer, "gpu_mailbox", self._client) for peer in self._peers]
        return self._for_gpus

    @property
    def mailboxes(self) -> int:
        return len(self._peers)

    @property
    def loaded(self) -> bool:
        return bool(self._attached)

    def finish_loading(self) -> None:
        while not self.loaded:
            time.sleep(0.05)
            with suppress(ExpertsUnavailable):  # one has died again
                self.refresh()

    def open_line(self, worker: int, line: Line) -> None:
        _call(self._peers[worker], "open_line", line)

    def counters(self) -> dict[str, float]:
        mailbox, by_ref = self._mailbox.counters(), self._object_refs.counters()
        by_ref["object_ref_calls"] = by_ref.pop("mailbox_calls")
        return mailbox | {name: mailbox.get(name, 0) + value for name, value in by_ref.items()}

    def refresh(self) -> None:
        """Between steps: follow any expert worker that has restarted."""
        if addresses := self._addresses():
            self._look()
        if addresses and addresses != self._attached:
            self._object_refs.attach(addresses, stored_slots(self._peers, self._client))
            self._mailbox.attach(addresses)
            self._attached, self._for_gpus = addresses, []

    def reconnect(self) -> None:
        """After a failed step: raises unless every expert worker answers."""
        try:
            for peer in self._peers:
                peer.call("status", timeout=2)
        except Unreachable as error:
            time.sleep(RETRY_SECONDS)
            raise (ExpertsLoading if self._look() else ExpertsUnavailable)(str(error)) from error
        self.refresh()

    def _look(self) -> bool:
        return self._loads.look({peer.member.name: peer.status for peer in self._peers})

    def _addresses(self) -> list[Any] | None:
        statuses = [peer.status for peer in self._peers]
        ready = all(status.ready for status in statuses)
        return [status.address for status in statuses] if ready else None


def _call(peer: Peer, method: str, argument: object) -> Any:
    try:
        return peer.call(method, argument, timeout=STAGE_SECONDS)
    except Unreachable as error:
        raise ExpertsUnavailable(str(error)) from error
