"""An attention worker: the engine, with everything but the routed experts."""

import asyncio
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from moeray.cluster.cache.export import PageForm
from moeray.cluster.channels.hosted_experts import HostedExperts
from moeray.cluster.channels.link import LinkServer
from moeray.cluster.channels.object_refs import RemoteBlockStore
from moeray.cluster.channels.peer import Peer
from moeray.cluster.channels.remote_experts import RemoteExperts
from moeray.cluster.roles.worker import FLUSH_SECONDS, Worker, until
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.kernels.cpu import Pool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.fingerprint import start_key_seed
from moeray.workers.engine.samplers import samplers_for
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.load import load_model
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Model
from moeray.workers.plan import Plan, draft_capacity
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.drafter import Drafter
from moeray.workers.speculation.mtp import MtpDrafter
from moeray.workers.speculation.ngram import NgramDrafter
from moeray.workers.transports.local import LocalExperts
from moeray.workers.transports.pooled import Table

SEED_SECONDS = 30

Remote = RemoteExperts | HostedExperts


class AttentionWorker(Worker):
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        draft: Checkpoint | None,
        vocabulary: Vocabulary,
        plan: Plan,
        checkpoint_bytes: int,
    ) -> None:
        super().__init__(checkpoint_bytes)
        self._settings = settings
        self._checkpoint, self._draft = checkpoint, draft
        self._vocabulary = vocabulary
        self._plan = plan
        self._remote: Remote | None = None
        self._engine: Engine | None = None
        self._store: RemoteBlockStore | None = None
        self._seed: Future[bytes] | None = None
        self._gpu_counters: Callable[[], dict[str, float]] = dict

    def start(self) -> None:
        settings = self._settings
        store = None
        remote: Remote | None = None
        pool = Pool(self.seat.cpus, settings.isa, settings.deterministic)
        self.update(isa=pool.isa)
        if caches := self.placement.of("cache"):
            self._store = store = RemoteBlockStore(settings.cache_dir, Peer(caches[0]))
            self._seed = self._start_seed(pool.isa)
        if settings.hosted:
            remote = HostedExperts(self._checkpoint.spec, pool, self.update)
        elif self.placement.of("expert"):
            remote = RemoteExperts(self.placement, self.seat, pool, settings.transport == "auto")
        model = self._load_model(pool, remote)
        drafter = self._drafter(model, pool)
        self._checkpoint.require_unchanged()  # last, since a load can take many minutes
        self._any_page = model.read_page(0)
        link = LinkServer(self.host, self.seat.name)
        self._remote = remote
        own = model.experts if isinstance(model, Decoder) else None
        self._experts = own if isinstance(own, LocalExperts) else remote
        self._engine = Engine(
            model,
            link.emit,
            store=store,
            seed=self._seed,
            samplers=samplers_for(self._vocabulary, model.spec.vocab_size),
            context_shift=settings.context_shift,
            reconnect=remote.reconnect if remote else None,
            refresh=remote.refresh if remote else None,
            recovery=settings.recovery_timeout,
            drafter=drafter,
        )
        link.start(self._engine)
        self.update(address=link.address)

    def _start_seed(self, isa: str) -> Future[bytes]:
        settings = self._settings
        unusual: dict[str, Any] = {}
        if settings.kv_dtype != "bf16":
            unusual["kv_dtype"] = settings.kv_dtype
        if settings.deterministic:  # then rounding counts too
            slices = len(self.placement.of("expert")) or settings.expert_workers or 1
            unusual["invariant"] = (isa, slices, *["hosted"] * settings.hosted)
        return start_key_seed(
            self._checkpoint,
            settings.cache_dir,
            quantize=settings.quantize,
            device="cuda" if settings.gpus else "cpu",
            **unusual,
        )

    def _load_model(self, pool: Pool, remote: Remote | None) -> Decoder | SplitModel:
        if isinstance(self._plan, GpuPlan):
            return self._load_on_gpu(self._plan, pool, remote)
        capacity, quantize = self._plan.capacity, self._settings.quantize
        experts = remote.experts if remote else None
        return load_model(
            self._checkpoint,
            capacity,
            pool,
            quantize,
            experts,
            self.count_loaded,
            overlap=self._settings.hosted,
        )

    def _load_on_gpu(self, plan: GpuPlan, pool: Pool, remote: Remote | None) -> SplitModel:
        from moeray.workers.gpu.load import load_gpu_model  # the CPU path never imports torch

        hosted = isinstance(remote, HostedExperts)
        model = load_gpu_model(
            self._checkpoint,
            plan,
            self._devices,
            pool,
            remote,
            self._settings.quantize,
            self.count_loaded,
            stream_from=plan.capacity.step_tokens + 1 if hosted else None,
        )
        if not hosted:  # whose experts may be far from loaded
            model.warm_up()
        self._gpu_counters = model.counters
        return model

    def _drafter(self, model: Decoder | SplitModel, pool: Pool) -> Drafter | None:
        if self._draft:
            return ModelDrafter(self._load_draft(self._draft, pool), model.spec.vocab_size)
        if model.next_token:
            return MtpDrafter(model.next_token)
        return NgramDrafter() if self._settings.speculate == "ngram" else None

    def _load_draft(self, draft: Checkpoint, pool: Pool) -> Model:
        """Whole, where attention runs: on this worker's cores, or on its first GPU."""
        plan, quantize, progress = self._plan, self._settings.quantize, self.count_loaded
        model: Model
        if isinstance(plan, GpuPlan):
            from moeray.workers.gpu.load import load_gpu_model

            own, first = plan.of_draft(draft.spec), self._devices[:1]
            model = load_gpu_model(draft, own, first, pool, None, quantize, progress)
            model.warm_up()
        else:
            capacity = draft_capacity(draft.spec, plan.capacity)
            model = load_model(draft, capacity, pool, quantize, None, progress)
        draft.require_unchanged()
        return model

    @property
    def _devices(self) -> list[str]:
        return [f"cuda:{gpu}" for gpu in self._settings.gpus[self.seat.index]]

    def follow(self, table: Table) -> None:
        assert isinstance(self._remote, HostedExperts)
        self._remote.table = table

    def page_form(self) -> PageForm:
        assert self._seed
        if not wait([self._seed], SEED_SECONDS).done:
            raise TimeoutError("the weights are still being hashed")
        return PageForm.of(self._seed.result(), self._any_page)

    def status(self) -> Status:
        if self._engine and (failure := self._engine.stats().failure):
            self.update(state="failed", error=failure)
        return super().status()

    def counters(self) -> dict[str, float]:
        assert self._engine
        stats = dataclasses.asdict(self._engine.stats())
        del stats["failure"]
        stats["kv_usage"] = stats["used_pages"] / stats["pages"]
        stats |= {"cache_damaged": self._store.damaged} if self._store else {}
        stats |= self._gpu_counters()
        return super().counters() | stats | (self._experts.counters() if self._experts else {})

    def close(self) -> None:
        """End open requests, and send finished blocks to the cache."""
        if self._engine:
            self._engine.close(FLUSH_SECONDS)

    async def __del__(self) -> None:
        if engine := self._engine:
            seconds = self._settings.drain_timeout
            finished = until(lambda: not engine.busy, seconds)
            await asyncio.gather(self.outlast("router", seconds), finished)
        await asyncio.to_thread(self.close)
