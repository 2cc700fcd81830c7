"""An attention worker: the engine, with everything but the routed experts."""

import asyncio
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from moeray.cluster.cache.export import PageForm
from moeray.cluster.channels.cache_client import CacheClient
from moeray.cluster.channels.expert_hosts import ExpertHosts
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.channels.peer import Peer
from moeray.cluster.channels.same_host_workers import SameHostWorkers
from moeray.cluster.planning.numerics import numerics_of
from moeray.cluster.roles.worker import FLUSH_SECONDS, Worker, until
from moeray.cluster.settings import Settings
from moeray.cluster.status import HeldGpu, Status
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu.backend import Backend
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.guided_samplers import samplers_for
from moeray.workers.engine.store.fingerprint import start_key_seed
from moeray.workers.experts.tcp.client import Table
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_drafters, load_model, open_tower
from moeray.workers.models.backends import attention_backends
from moeray.workers.models.slots import snapshot_bytes
from moeray.workers.planning.plan import Plan

SEED_SECONDS = 30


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
        self._workers: ExpertWorkers | None = None
        self._engine: Engine | None = None
        self._store: CacheClient | None = None
        self._seed: Future[bytes] | None = None
        self._backends: Callable[[], tuple[Backend, ...]] = tuple

    def start(self) -> None:
        settings, member, store = self._settings, self.member, None
        threads = ThreadPool(member.cpus, settings.isa, settings.deterministic)
        self.update(isa=threads.isa)
        hasher, loader = self.join_convoy(self._checkpoint, readers=2)
        if caches := self.placement.of("cache"):
            self._store = store = CacheClient(settings.cache_dir, Peer(caches[0]))
            numerics = numerics_of(settings, threads.isa, len(self.placement.of("expert")))
            self._seed = start_key_seed(self._checkpoint, settings.cache_dir, numerics, hasher)
        else:
            hasher.close()
        workers: ExpertWorkers | None = None
        if settings.hosted:
            workers = ExpertHosts(self._checkpoint.spec, threads, self.update)
        elif self.placement.of("expert"):
            workers = SameHostWorkers(self.placement, member, threads, settings.transport == "auto")
        if workers:
            loader.close()
        gpus = settings.devices(member.index)
        cards = zip(settings.gpus[member.index], self._plan.cards, strict=True) if gpus else ()
        held = (HeldGpu(at, c.tensor_bytes + c.draft_bytes, c.gpu_bytes) for at, c in cards)
        self.update(gpus=tuple(held))
        folder = settings.cache_dir if caches else None
        # It takes up to a second, so not after the wait for the experts.
        samplers = samplers_for(self._vocabulary, self._checkpoint.spec.vocab_size)
        model = load_model(
            self._checkpoint, self._plan, threads, workers, gpus, self.count_loaded, loader, folder
        )
        drafters = load_drafters(model, self._draft, self._plan, threads, gpus, self.count_loaded)
        self._tower = open_tower(model, self._checkpoint, self._plan, threads, folder)
        self._model_counters = model.counters
        self._backends = partial(attention_backends, model)  # a first step may yet change them
        self._any_page = model.read_page(0)
        link = LinkServer(self.host, self.member.name)
        self._workers = workers
        self._engine = Engine(
            model,
            link.emit,
            store=store,
            seed=self._seed,
            samplers=samplers,
            context_shift=settings.context_shift,
            reconnect=workers.reconnect if workers else None,
            refresh=workers.refresh if workers else None,
            recovery=settings.recovery_timeout,
            drafters=drafters if settings.drafts else (),
            tower=self._tower,
            pixels=link.pixels,
        )
        link.start(self._engine)
        self.update(address=link.address)

    def follow(self, table: Table) -> None:
        assert isinstance(self._workers, ExpertHosts)
        self._workers.table = table

    def keep_waiting(self) -> None:
        """An expert host has loaded more."""
        assert isinstance(self._workers, ExpertHosts)
        self._workers.advancing = True

    def page_form(self) -> PageForm:
        assert self._seed
        if not wait([self._seed], SEED_SECONDS).done:
            raise TimeoutError("the weights are still being hashed")
        return PageForm.of(
            self._seed.result(), self._any_page, snapshot_bytes(self._checkpoint.spec)
        )

    def tower_identity(self) -> bytes:
        """As the keys of pages with images have it."""
        return self._tower.identity() if self._tower else b""

    def status(self) -> Status:
        if self._engine and (failure := self._engine.stats().failure):
            self.update(state="failed", error=failure)
        return dataclasses.replace(super().status(), attention=self._backends())

    def counters(self) -> dict[str, float]:
        assert self._engine
        stats = dataclasses.asdict(self._engine.stats())
        del stats["failure"]
        stats["kv_usage"] = stats["used_pages"] / stats["pages"]
        stats |= {"cache_damaged": self._store.damaged} if self._store else {}
        return super().counters() | stats | self._model_counters()

    def close(self) -> None:
        """End open requests, and send finished blocks to the cache."""
        if self._engine:
            self._engine.close(FLUSH_SECONDS)

    async def finish(self) -> None:
        if engine := self._engine:
            seconds = self._settings.drain_timeout
            finished = until(lambda: not engine.busy, seconds)
            await asyncio.gather(self.outlast("router", seconds), finished)
        await asyncio.to_thread(self.close)
