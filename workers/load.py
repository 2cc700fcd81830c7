"""The one way from a checkpoint and a plan to a running model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.matrix import Arena
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.convoy import Reader, drop_cached
from moeray.workers.checkpoints.weights import Progress, WeightLoader
from moeray.workers.engine.drafts.drafter import Drafter
from moeray.workers.engine.lazy_tower import LazyTower
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.paged import open_shard
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.workers import ExpertWorkers, InProcessWorker
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.split import SplitModel
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.mtp import MtpDrafter
from moeray.workers.speculation.ngram import NgramDrafter

LoadedModel: TypeAlias = Decoder | SplitModel


def load_model(
    checkpoint: Checkpoint,
    plan: Plan,
    threads: ThreadPool,
    workers: ExpertWorkers | None = None,
    gpus: Sequence[str] = (),
    progress: Progress | None = None,
    reader: Reader | None = None,
    cache_dir: Path | None = None,
) -> LoadedModel:
    """Without `workers`, the routed experts are loaded into this process, by `reader` if given.

    `gpus` has a device, as torch names it, for each of the plan's cards.
    """
    if plan.cards:
        from moeray.workers.gpu import load as on_gpus  # the CPU path never imports torch

        on_gpus.reserve(plan, gpus)
    if workers is None:
        layers = plan.host_layers(checkpoint.spec)
        passed = reader.reach_tensor if reader else drop_cached
        loader = Loader(ShardSlice(checkpoint, quantize=plan.quantize), threads, progress, passed)
        shard = open_shard(loader, layers, plan.paging(cache_dir))
        workers = InProcessWorker(shard, for_gpu=bool(plan.cards))
    weights = WeightLoader(checkpoint, CpuOps(threads), threads, plan.quantize, progress)
    model: LoadedModel
    if plan.cards:
        model = on_gpus.load_on_gpus(weights, plan, workers, gpus)
        if not workers.remote:  # whose experts may be far from loaded
            model.warm_up()
    else:
        weights = replace(weights, memory=Arena().take)
        model = Decoder(
            weights, workers.experts, plan.capacity, workers.remote, counters=workers.counters
        )
        workers.finish_loading()
    if reader:
        reader.close()
    checkpoint.require_unchanged()  # last, since a load can take many minutes
    return model


def load_drafters(
    model: LoadedModel,
    draft: Checkpoint | None,
    plan: Plan,
    threads: ThreadPool,
    gpus: Sequence[str] = (),
    progress: Progress | None = None,
) -> list[Drafter]:
    """N-grams, and the draft model or the MTP layer if there is one. `plan` is that of `model`."""
    if draft:
        small = load_model(draft, plan.of_draft(draft.spec), threads, None, gpus[:1], progress)
        return [NgramDrafter(), ModelDrafter(small, model.spec.vocab_size)]
    return [NgramDrafter(), MtpDrafter(model.mtp)] if model.mtp else [NgramDrafter()]


def open_tower(
    model: LoadedModel,
    checkpoint: Checkpoint,
    plan: Plan,
    threads: ThreadPool,
    cache_dir: Path | None = None,
) -> LazyTower | None:
    """That of `model`, if it has one. Its weights are loaded when it is first used."""
    if not checkpoint.spec.vision:
        return None
    if not plan.tower_on_card:
        return LazyTower(checkpoint, CpuOps(threads), threads, cache_dir)
    from moeray.workers.gpu.model import GpuModel

    assert isinstance(model, GpuModel)
    card = model.cards[0]
    return LazyTower(checkpoint, card.ops, threads, cache_dir, card.select)
