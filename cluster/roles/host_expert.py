"""An expert worker of an expert host: one slice of whichever experts it is told to hold."""

import asyncio
import contextlib
import time
from dataclasses import replace

from moeray.cluster.channels.peer import Peer
from moeray.cluster.planning.survey import Survey
from moeray.cluster.roles.worker import Worker
from moeray.cluster.settings import HostSettings
from moeray.cluster.status import Share
from moeray.kernels.ceilings import read_rate
from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxServer, largest_batch
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard, expert_bytes
from moeray.workers.experts.tcp.server import HostServer

IDLE_SECONDS = 0.2
LEAD_BYTES = (
    4 << 30
)  # of experts that it may be ahead of the others by, since all read the same rows
UNNEEDED_SECONDS = 10  # without a word from the router, after which a leaving worker goes


class HostExpertWorker(Worker):
    """The host's first worker speaks for it, and reaches the others by mailbox."""

    def __init__(self, settings: HostSettings, survey: Survey, *_siblings: object) -> None:
        super().__init__(notices=survey.notices)
        self._settings, self._survey = settings, survey
        self._wanted: frozenset[int] = frozenset()
        self._told_at = 0.0
        self._siblings: list[Peer] = []
        self._attached: list[object] = []

    def start(self) -> None:
        settings, survey, member = self._settings, self._survey, self.member
        threads = ThreadPool(member.cpus, settings.isa)
        given = settings.memory_bandwidth
        bandwidth = 1e9 * given / member.count if given else read_rate(threads)
        share = ShardSlice(survey.checkpoint, member.index, member.count, settings.quantize)
        self._shard = ExpertShard(Loader(share, threads, passed=lambda _: None), experts=())
        self._others = [Peer(other) for other in self.placement.of("expert") if other != member]
        self._server: HostServer | MailboxServer
        if member.index:
            self._server = MailboxServer(self._shard, 1, 0, largest_batch(self._shard.spec))
        else:
            self._server = HostServer(self._shard, self.host, settings.shares_cores)
            self._siblings = self._others
        self._share = Share(settings.serves, survey.identity, survey.room, bandwidth)
        self.update(isa=threads.isa, address=self._server.address, share=self._share)

    def keep_up(self) -> None:
        """One expert at a time, so that a change of mind wastes little."""
        cached: set[int] = set()  # those that it has read, and that others may have yet to
        lead = max(2, LEAD_BYTES // expert_bytes(self._survey.checkpoint, None))
        while True:
            self._attach_siblings()
            wanted, held = self._wanted, self._shard.held
            theirs = [s.share.held for peer in self._others if (s := peer.status).ready and s.share]
            for expert in cached - {expert for own in theirs for expert in wanted - own}:
                self._shard.drop_cached(expert)
                cached.remove(expert)
            # It catches up first, or two workers could each wait for the other.
            behind = (wanted - held) & frozenset().union(*theirs)
            more = set(sorted(behind or (wanted - held if len(cached) < lead else ()))[:1])
            if more or held - wanted:
                self._shard.hold(wanted & held | more)
                self._survey.checkpoint.require_unchanged()
                cached |= more
            held = self._shard.held
            progress = len(wanted & held) / len(wanted) if wanted else 1.0
            self.update(share=replace(self._share, wanted=wanted, held=held), progress=progress)
            if not more:
                time.sleep(IDLE_SECONDS)

    def hold(self, experts: frozenset[int]) -> None:
        self._wanted, self._told_at = experts, time.monotonic()

    def counters(self) -> dict[str, float]:
        held = {"held_experts": len(self._shard.held)}
        return super().counters() | self._shard.counters() | held

    def _attach_siblings(self) -> None:
        addresses = [peer.status.address for peer in self._siblings]
        if isinstance(self._server, HostServer) and all(addresses) and addresses != self._attached:
            with contextlib.suppress(ExpertsUnavailable):  # one has died again
                self._server.attach(addresses)
                self._attached = addresses

    async def finish(self) -> None:
        """Serve on until the experts have moved."""
        self._told_at = time.monotonic()
        while self._wanted and time.monotonic() - self._told_at < UNNEEDED_SECONDS:
            await asyncio.sleep(IDLE_SECONDS)
