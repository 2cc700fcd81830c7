"""Builds a model that runs on GPUs."""

from collections.abc import Sequence

import torch

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Progress, Quantize, WeightLoader
from moeray.workers.errors import UserError
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.workers import ExpertWorkers, InProcessWorker
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.model import GpuDecoder, GpuModel, select
from moeray.workers.gpu.relay import Relay
from moeray.workers.gpu.resident import ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.gpu.threshold import measure_threshold
from moeray.workers.planning.cards import CardPlan, GpuPlan


def load_gpu_model(
    checkpoint: Checkpoint,
    plan: GpuPlan,
    devices: Sequence[torch.device | str],
    threads: ThreadPool,
    workers: ExpertWorkers | None = None,
    quantize: Quantize = None,
    progress: Progress | None = None,
    *,
    stream_from: int | None = None,
    flashinfer: bool = True,
) -> GpuModel:
    """Without `workers`, the experts are in this process. Without `stream_from`, it is measured."""
    spec, step_tokens = checkpoint.spec, plan.capacity.step_tokens
    cards = list(zip(plan.cards, map(torch.device, devices), strict=True))
    for card, device in cards:
        _reserve(card.tensor_bytes, device)
    shard = None
    if workers is None:
        shard = ExpertShard(checkpoint, threads, 0, 1, quantize, progress, plan.host_layers)
        workers = InProcessWorker(shard)

    def load(card: CardPlan, device: torch.device) -> GpuDecoder:
        select(device)
        count = spec.routing.experts
        remote = [layer for layer in card.packed if card.places.get(layer) != count]
        mailbox = GpuMailbox(workers, device) if remote and workers.addresses else None
        graphs = device.type == "cuda" and (mailbox or not remote)
        ops = CudaOps(device, card.scratch_bytes, GRAPH_TOKENS if graphs else 0, flashinfer)
        weights = WeightLoader(checkpoint, ops, threads, quantize, progress)
        ring = Ring(device, card.slot_bytes, (workers.client, card.layers.start), workers.stage)
        residents = {}
        for layer, places in card.places.items():
            residents[layer] = resident = ResidentExperts(
                layer, card.packed[layer], places, count, device
            )
            if layer in plan.host_layers:
                resident.fetch(ring, resident.held.tolist(), resident.held.tolist())
            else:
                resident.load(weights.layer(layer))

        relay = Relay(ops, workers.experts)
        experts = HybridExperts(
            ops, spec, step_tokens, card.packed, residents, ring, relay, mailbox
        )
        if stream_from is not None:
            experts.stream_from = stream_from
        elif remote:  # before the KV pool takes the room that this needs
            experts.stream_from = measure_threshold(ops, experts, spec, remote[0], step_tokens)
        return GpuDecoder(weights, experts, plan.capacity, held=card.layers)

    return GpuModel([load(*card) for card in cards], shard.counters if shard else dict)


def _reserve(nbytes: int, device: torch.device) -> None:
    """torch keeps the block and cuts later tensors from it, so they leave no gaps."""
    select(device)
    try:
        torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{device} no longer has the {nbytes / 1e9:.1f} GB that were planned. Stop what else "
            "uses it, or lower --gpu-memory."
        ) from error
