"""An attention worker: the engine, with everything but the routed experts."""

import dataclasses
from collections.abc import Callable

from moeray.cluster.direct import Peer
from moeray.cluster.link import LinkServer
from moeray.cluster.object_refs import RemoteBlockStore
from moeray.cluster.roles.remote_experts import RemoteExperts
from moeray.cluster.roles.worker import Worker
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.kernels.cpu import Pool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.fingerprint import start_key_seed
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.load import load_model
from moeray.workers.plan import Plan

FLUSH_SECONDS = 5


class AttentionWorker(Worker):
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, plan: Plan, checkpoint_bytes: int
    ) -> None:
        super().__init__(checkpoint_bytes)
        self._settings = settings
        self._checkpoint = checkpoint
        self._plan = plan
        self._remote: RemoteExperts | None = None
        self._engine: Engine | None = None
        self._gpu_counters: Callable[[], dict[str, float]] = dict

    def start(self) -> None:
        settings = self._settings
        store = seed = remote = None
        if caches := self.placement.of("cache"):
            store = RemoteBlockStore(Peer(caches[0]))
            seed = start_key_seed(
                self._checkpoint,
                settings.cache_dir,
                quantize=settings.quantize,
                device="cuda" if settings.gpus else "cpu",
            )
        pool = Pool(self.seat.cpus, settings.isa)
        self.update(isa=pool.isa)
        if self.placement.of("expert"):
            remote = RemoteExperts(self.placement, self.seat, pool, settings.transport == "auto")
        model = self._load_model(pool, remote)
        self._checkpoint.require_unchanged()  # last, since a load can take many minutes
        link = LinkServer(self.host)
        self._remote = remote
        self._engine = Engine(
            model,
            link.emit,
            store=store,
            seed=seed,
            reconnect=remote.reconnect if remote else None,
            idle=remote.refresh if remote else None,
        )
        link.start(self._engine)
        self.update(address=link.address)

    def _load_model(self, pool: Pool, remote: RemoteExperts | None) -> Decoder:
        if isinstance(self._plan, GpuPlan):
            return self._load_on_gpu(self._plan, pool, remote)
        capacity, quantize = self._plan.capacity, self._settings.quantize
        experts = remote.experts if remote else None
        return load_model(self._checkpoint, capacity, pool, quantize, experts, self.count_loaded)

    def _load_on_gpu(self, plan: GpuPlan, pool: Pool, remote: RemoteExperts | None) -> Decoder:
        from moeray.workers.gpu.model import load_gpu_model  # the CPU path never imports torch

        device, quantize = f"cuda:{self._settings.gpus[self.seat.index]}", self._settings.quantize
        model = load_gpu_model(
            self._checkpoint, plan, device, pool, remote, quantize, self.count_loaded
        )
        model.warm_up()
        self._gpu_counters = model.counters
        return model

    def status(self) -> Status:
        if self._engine and (failure := self._engine.stats().failure):
            self.update(state="failed", error=failure)
        return super().status()

    def counters(self) -> dict[str, float]:
        assert self._engine
        stats = dataclasses.asdict(self._engine.stats())
        del stats["failure"]
        stats["kv_usage"] = stats["used_pages"] / stats["pages"]
        stats |= self._gpu_counters()
        return super().counters() | stats | (self._remote.counters() if self._remote else {})

    def close(self) -> None:
        """End open requests, and send finished blocks to the cache."""
        if self._engine:
            self._engine.close(FLUSH_SECONDS)

    def __del__(self) -> None:  # Serve calls this before it stops a replica
        self.close()
