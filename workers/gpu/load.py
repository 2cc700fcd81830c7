"""Builds a model that runs on GPUs."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.errors import UserError
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.model import GpuDecoder, GpuModel, select
from moeray.workers.gpu.relay import Relay
from moeray.workers.gpu.resident import LayerExperts, ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.gpu.threshold import measure_threshold
from moeray.workers.planning.plan import CardPlan, Plan


def load_on_gpus(
    source: WeightLoader,
    plan: Plan,
    workers: ExpertWorkers,
    devices: Sequence[torch.device | str],
    *,
    stream_from: int | None = None,
) -> GpuModel:
    """Without `stream_from`, it is measured."""
    spec, step_tokens = source.spec, plan.capacity.step_tokens
    cards = list(zip(plan.cards, map(torch.device, devices), strict=True))

    def layers_on_host(card: CardPlan) -> list[int]:
        return [layer for layer in card.packed if card.places.get(layer) != spec.routing.experts]

    def load(card: CardPlan, device: torch.device) -> GpuDecoder:
        select(device)
        count, on_host = spec.routing.experts, layers_on_host(card)
        mailbox = GpuMailbox(workers, device) if on_host and workers.mailboxes else None
        graphs = device.type == "cuda" and (mailbox or not on_host)
        ops = CudaOps(
            device, card.scratch_bytes, GRAPH_TOKENS if graphs else 0, device.type == "cuda"
        )
        weights = replace(source, ops=ops)
        ring = Ring(
            device, card.ring_slot_bytes, (workers.client, card.layers.start), workers.stage
        )
        residents = {}
        for layer, places in card.places.items():
            residents[layer] = resident = ResidentExperts(
                layer, card.packed[layer], places, count, device
            )
            if layer not in plan.host_layers(spec):
                resident.load(weights.layer(layer))

        relay = Relay(ops, workers.experts)
        layers = {at: LayerExperts(weights.layer(at), own) for at, own in card.packed.items()}
        experts = HybridExperts(ops, spec, step_tokens, layers, residents, ring, relay, mailbox)
        return GpuDecoder(weights, experts, plan.capacity, held=card.layers)

    def connect(part: GpuDecoder, card: CardPlan) -> None:
        select(part.ops.device)
        experts, on_host = part.experts, layers_on_host(card)
        if experts.mailbox:
            experts.mailbox.attach()
        for layer, resident in experts.residents.items():
            if layer in plan.host_layers(spec):
                resident.fetch(experts.ring, resident.held.tolist(), resident.held.tolist())
        if stream_from is not None:
            experts.stream_from = stream_from
        elif on_host and not workers.remote:
            experts.stream_from = measure_threshold(part, on_host[0])

    model = GpuModel([load(*card) for card in cards], workers.counters)
    if not workers.loaded:
        model.rehearse()
    workers.finish_loading()
    for part, card in zip(model.parts, plan.cards, strict=True):
        connect(part, card)
    return model


def reserve(plan: Plan, devices: Sequence[str]) -> None:
    """torch keeps each block and cuts later tensors from it, so they leave no gaps."""
    for card, device in zip(plan.cards, map(torch.device, devices), strict=True):
        select(device)
        try:
            torch.empty(card.tensor_bytes, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{device} no longer has the {card.tensor_bytes / 1e9:.1f} GB that were planned. "
                "Stop what else uses it, or lower --gpu-memory."
            ) from error
