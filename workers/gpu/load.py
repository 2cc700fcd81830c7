"""Builds a model that runs on GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.errors import UserError
from moeray.workers.experts.mailbox import RELAY_TOKENS
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.bridge import Bridge
from moeray.workers.gpu.hot import HotExperts
from moeray.workers.gpu.hybrid import HybridExperts, Team, relay_all
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.model import GpuDecoder, GpuModel
from moeray.workers.gpu.pinned import select
from moeray.workers.gpu.resident import LayerExperts, ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.gpu.streamer import Streamer
from moeray.workers.gpu.timing import Timer
from moeray.workers.models.decoder import Decoder
from moeray.workers.planning.division import Division, Work, divide, fewest_streamed
from moeray.workers.planning.plan import CardPlan, Plan


def load_on_gpus(
    source: WeightLoader,
    plan: Plan,
    workers: ExpertWorkers,
    devices: Sequence[torch.device | str],
    *,
    division: Callable[[Work], Division] | None = None,
) -> GpuModel:
    """Without a `division` of the experts' work, it follows from measured rates."""
    spec, capacity, in_ram = source.spec, plan.capacity, plan.host_layers(source.spec)

    def prepare(card: CardPlan, device: torch.device) -> Streamer:
        select(device)
        on_gpu = device.type == "cuda"
        ops = CudaOps(device, card.scratch_bytes, GRAPH_TOKENS * on_gpu, on_gpu)
        ring = Ring(device, card.ring_slot_bytes, workers) if card.ring_slot_bytes else None
        return Streamer(ops, spec, capacity, ring)

    def load(index: int, card: CardPlan) -> GpuDecoder:
        streamer, count = streamers[index], spec.routing.experts
        select(device := streamer.ops.device)
        weights = replace(source, ops=streamer.ops)
        layers = {at: LayerExperts(weights, at, own) for at, own in card.packed.items()}
        residents = {at: ResidentExperts(layers[at], n, device) for at, n in card.places.items()}
        for layer, resident in residents.items():
            if layer not in in_ram or not streamer.ring:
                resident.load()
        relays = any(card.places.get(layer) != count for layer in card.packed)
        mailbox = GpuMailbox(workers, device) if relays else None
        hot = HotExperts(spec, residents, streamer.ring, device)
        experts = HybridExperts(team, index, layers, residents, hot, mailbox)
        return GpuDecoder(weights, experts, capacity, card)

    streamers = list(map(prepare, plan.cards, map(torch.device, devices)))
    team = Team(streamers, Bridge(streamers[0].ops.device) if streamers[1:] else None)
    first = range(plan.cpu_layers)
    on_cpu = Decoder(source, workers.experts, capacity, held=first) if first else None
    model = GpuModel(on_cpu, [load(*each) for each in enumerate(plan.cards)], workers.counters)
    if workers.remote or not workers.loaded:
        model.rehearse()
    workers.finish_loading()
    for card in model.cards:
        _connect(card, in_ram)
    team.divide = division or _measured(model)
    if plan.resident is not None:
        team.divide = partial(_relaying_once, team.divide)
    return model


def _relaying_once(divide: Callable[[Work], Division], work: Work) -> Division:
    """Each further call to the expert workers would read the disk again."""
    return divide(replace(work, most_relayed=min(work.most_relayed, RELAY_TOKENS)))


def _connect(card: GpuDecoder, in_ram: range) -> None:
    select(card.ops.device)
    experts = card.experts
    if experts.mailbox:
        experts.mailbox.attach()
    for layer, resident in experts.residents.items():
        if layer in in_ram and (ring := experts.streamer.ring):
            resident.fetch(ring, resident.held.tolist(), resident.held.tolist())


def _measured(model: GpuModel) -> Callable[[Work], Division]:
    for card in model.cards:
        experts = card.experts
        cold = [layer for layer in experts.layers if not experts.holds_all(layer)]
        if cold and experts.streamer.ring:
            with card.stepping(0):
                costs = Timer(experts, cold[0], model.capacity.step_tokens).costs()
            model.forget()
            size = experts.layers[cold[0]].packed.nbytes
            model.stream_from = fewest_streamed(model.spec.routing, model.capacity, size, costs)
            return partial(divide, costs=costs)
    return relay_all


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
