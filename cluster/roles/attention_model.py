"""An attention worker's model and its source of drafts, on whichever device the plan is for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from moeray.cluster.channels.expert_hosts import ExpertHosts
from moeray.cluster.channels.same_host_workers import SameHostWorkers
from moeray.cluster.settings import Settings
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Progress
from moeray.workers.engine.drafts.drafter import Drafter
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.load import load_model
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Capacity
from moeray.workers.planning.cards import GpuPlan
from moeray.workers.planning.plan import Plan, draft_capacity
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.mtp import MtpDrafter
from moeray.workers.speculation.ngram import NgramDrafter

Remote: TypeAlias = SameHostWorkers | ExpertHosts
Counters: TypeAlias = Callable[[], dict[str, float]]
Loaded: TypeAlias = tuple[Decoder | SplitModel, Counters]  # those of its GPUs and its own experts


@dataclass(frozen=True)
class ModelLoader:
    settings: Settings
    plan: Plan
    index: int  # of the attention worker
    threads: ThreadPool
    progress: Progress

    def model(self, checkpoint: Checkpoint, remote: Remote | None) -> Loaded:
        if isinstance(self.plan, GpuPlan):
            return self._on_gpu(checkpoint, self.plan, remote)
        return self._on_cpu(checkpoint, self.plan.capacity, remote)

    def drafter(self, model: Decoder | SplitModel, draft: Checkpoint | None) -> Drafter | None:
        """A draft model is whole where attention runs: on its cores, or on its first GPU."""
        if draft:
            if isinstance(self.plan, GpuPlan):
                small, _ = self._on_gpu(draft, self.plan.of_draft(draft.spec), None)
            else:
                small, _ = self._on_cpu(draft, draft_capacity(draft.spec, self.plan.capacity), None)
            draft.require_unchanged()
            return ModelDrafter(small, model.spec.vocab_size)
        if model.mtp:
            return MtpDrafter(model.mtp)
        return NgramDrafter() if self.settings.speculate == "ngram" else None

    def _on_cpu(self, checkpoint: Checkpoint, capacity: Capacity, remote: Remote | None) -> Loaded:
        model = load_model(
            checkpoint,
            capacity,
            self.threads,
            self.settings.quantize,
            remote.experts if remote else None,
            self.progress,
            overlap=isinstance(remote, ExpertHosts),
        )
        return model, model.experts.counters if isinstance(
            model.experts, InProcessExperts
        ) else dict

    def _on_gpu(self, checkpoint: Checkpoint, plan: GpuPlan, remote: Remote | None) -> Loaded:
        from moeray.workers.gpu.load import load_gpu_model  # the CPU path never imports torch

        hosted = isinstance(remote, ExpertHosts)
        model = load_gpu_model(
            checkpoint,
            plan,
            [f"cuda:{gpu}" for gpu in self.settings.gpus[self.index][: len(plan.cards)]],
            self.threads,
            remote,
            self.settings.quantize,
            self.progress,
            stream_from=plan.capacity.step_tokens + 1 if hosted else None,
        )
        if not hosted:  # whose experts may be far from loaded
            model.warm_up()
        return model, model.counters
