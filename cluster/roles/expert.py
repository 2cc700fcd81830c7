"""An expert worker: one slice of every routed expert."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moeray.cluster.channels.object_refs import StoredSlot
from moeray.cluster.placement import Member
from moeray.cluster.roles.worker import Worker
from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import Address, MailboxServer, largest_batch, mailbox_for_gpu
from moeray.workers.experts.paged import open_shard
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.residency import Paging
from moeray.workers.experts.staging import Line, Stager


@dataclass(frozen=True)
class ExpertSettings:
    """All that an expert worker is told. It restarts for nothing else."""

    checkpoint: Checkpoint
    layers: Sequence[int]
    quantize: Quantize
    isa: str | None
    deterministic: bool
    clients: int
    paging: Paging | None

    def identity(self, member: Member, actor_options: str | None) -> str:
        checkpoint, spec = self.checkpoint, self.checkpoint.spec
        facts = (
            {**vars(self), "checkpoint": (checkpoint.files, [s[:2] for s in checkpoint.stamps])},
            (spec.hidden, spec.routing.experts, spec.routing.active, spec.activation),
            (member, actor_options),
            Stamp.of(Path(_native.__file__)),  # another install may speak another protocol
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class ExpertWorker(Worker):
    def __init__(self, settings: ExpertSettings, checkpoint_bytes: int) -> None:
        super().__init__(checkpoint_bytes)
        self._settings = settings
        self._for_gpus: dict[int, MailboxServer] = {}  # by client

    def start(self) -> None:
        settings, member = self._settings, self.member
        threads = ThreadPool(member.cpus, settings.isa, settings.deterministic)
        self.update(isa=threads.isa)
        [reader] = self.join_convoy(settings.checkpoint, readers=1)
        share = ShardSlice(settings.checkpoint, member.index, member.count, settings.quantize)
        loader = Loader(share, threads, self.count_loaded, reader.reach_tensor)
        self._shard = shard = open_shard(loader, settings.layers, settings.paging)
        shard.load()
        reader.close()
        settings.checkpoint.require_unchanged()  # last, since a load can take many minutes
        self._stager = Stager(shard)
        tokens = largest_batch(shard.spec, member.count * settings.clients)
        self._stored = [StoredSlot.put(shard.spec, tokens) for _ in range(settings.clients)]
        self._mailbox = MailboxServer(shard, settings.clients, self.placement.version)
        for stored in self._stored:
            self._mailbox.serve(stored.mapped())
        self.update(address=self._mailbox.address)

    def stored_slot(self, client: int) -> StoredSlot:
        return self._stored[client]

    def counters(self) -> dict[str, float]:
        return super().counters() | self._shard.counters()

    def gpu_mailbox(self, client: int) -> Address:
        if client not in self._for_gpus:
            self._for_gpus[client] = mailbox_for_gpu(self._shard, self.placement.version)
        return self._for_gpus[client].address

    def open_line(self, line: Line) -> None:
        self._stager.open(line)
