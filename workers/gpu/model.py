"""The decoder on a GPU, with its experts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from moeray.kernels.cpu import Pool
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.errors import UserError
from moeray.workers.expert_shard import ExpertShard
from moeray.workers.gpu.hosts import ExpertHosts, LocalHost
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.gpu.relay import Relay
from moeray.workers.gpu.ring import Ring
from moeray.workers.gpu.shelf import Shelf
from moeray.workers.gpu.threshold import measure_threshold
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Span
from moeray.workers.models.weights import Quantize, WeightLoader

WARM_UP_TOKENS = (1, 2, 8, 32, 128)  # each takes other kernels


class GpuDecoder(Decoder):
    ops: CudaOps
    experts: HybridExperts

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        _select(self.ops.device)  # the engine's thread is not the one that loaded
        experts, tokens = self.experts, sum(len(span.tokens) for span in spans)
        if experts.shelves:
            experts.hot.before_step(tokens)
        mailbox = experts.mailbox if tokens <= GRAPH_TOKENS else None
        with mailbox.polled() if mailbox else nullcontext():
            return super().forward(spans)

    def warm_up(self) -> None:
        """Compile the kernels now, and not during the first request. It dirties the first pages."""
        limit = min(self.capacity.context, self.capacity.step_tokens)
        for tokens in (tokens for tokens in WARM_UP_TOKENS if tokens <= limit):
            self.forward([Span([0] * tokens, 0, range(-(-tokens // PAGE_TOKENS)))])
        self.experts.hot.forget()

    def counters(self) -> dict[str, float]:
        experts = self.experts
        return {
            "gpu_expert_choices": experts.hot.choices,
            "gpu_expert_hits": experts.hot.hits,
            "gpu_expert_hit_rate": experts.hot.hits / max(experts.hot.choices, 1),
            "gpu_expert_swaps": experts.hot.swaps,
            "gpu_streamed_bytes": experts.streamed_bytes,
            "gpu_stream_from": experts.stream_from,
            "gpu_graphs": len(self.ops.graphs),
        }


def load_gpu_model(
    checkpoint: Checkpoint,
    plan: GpuPlan,
    device: torch.device | str,
    pool: Pool,
    hosts: ExpertHosts | None = None,
    quantize: Quantize = None,
    progress: Callable[[int], None] | None = None,
    *,
    stream_from: int | None = None,
    flashinfer: bool = True,
) -> GpuDecoder:
    """Without `hosts`, the experts are in this process. Without `stream_from`, it is measured."""
    device, spec, step_tokens = torch.device(device), checkpoint.spec, plan.capacity.step_tokens
    _select(device)
    _reserve(plan.tensor_bytes, device)
    hosts = hosts or LocalHost(
        ExpertShard(checkpoint, pool, 0, 1, quantize, progress, plan.host_layers)
    )
    shelves = {
        layer: Shelf(layer, plan.packed[layer], places, spec.routing.experts, device)
        for layer, places in plan.places.items()
    }
    remote = [layer for layer in plan.host_layers if plan.places.get(layer) != spec.routing.experts]
    mailbox = GpuMailbox(hosts, device) if remote and hosts.addresses else None
    graphs = device.type == "cuda" and (mailbox or not remote)
    ops = CudaOps(device, plan.scratch_bytes, GRAPH_TOKENS if graphs else 0, flashinfer)
    weights = WeightLoader(checkpoint, ops, pool, quantize, progress)
    ring = Ring(device, plan.slot_bytes, hosts.client, hosts.stage)
    for layer, shelf in shelves.items():
        if layer in plan.host_layers:
            shelf.fetch(ring, shelf.held.tolist(), shelf.held.tolist())
        else:
            shelf.load(weights.layer(layer))

    relay = Relay(ops, hosts.experts)
    experts = HybridExperts(ops, spec, step_tokens, plan.packed, shelves, ring, relay, mailbox)
    if stream_from is not None:
        experts.stream_from = stream_from
    elif remote:  # before the KV pool takes the room that this needs
        experts.stream_from = measure_threshold(ops, experts, spec, remote[0], step_tokens)
    return GpuDecoder(weights, experts, plan.capacity)


def _select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _reserve(nbytes: int, device: torch.device) -> None:
    """torch keeps the block and cuts later tensors from it, so they leave no gaps."""
    try:
        torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{device} no longer has the {nbytes / 1e9:.1f} GB that were planned. Stop what else "
            "uses it, or lower --gpu-memory."
        ) from error
