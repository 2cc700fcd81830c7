"""Dividing each layer's routed experts between the GPU and the expert workers."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from moeray.kernels.gpu.experts import Parts, divide
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.gpu.hot import HotExperts
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.resident import LayerExperts, ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.models.experts import Experts
from moeray.workers.spec import ModelSpec


class HybridExperts:
    """An `Experts`. Those resident on the GPU run there; the batch's size decides about the others.

    up to GRAPH_TOKENS    the GPU writes to the expert workers' mailboxes itself
    below `stream_from`   the host relays the batch to them
    from there on         their weights are streamed to the GPU
    """

    def __init__(
        self,
        ops: CudaOps,
        spec: ModelSpec,
        step_tokens: int,
        layers: Mapping[int, LayerExperts],
        residents: Mapping[int, ResidentExperts],
        ring: Ring,
        relay: Experts,
        mailbox: GpuMailbox | None,
    ) -> None:
        self._ops, self._experts = ops, spec.routing.experts
        self._layers, self.residents, self.ring = layers, residents, ring
        self.relay, self.mailbox = relay, mailbox
        self.hot = HotExperts(spec, residents, ring, ops.device)
        self._elsewhere = ops.zeros((step_tokens, spec.routing.active), "int32")
        self._nowhere = ops.zeros((self._experts,), "int32") - 1
        self.stream_from = step_tokens + 1
        self.streamed_bytes = 0

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._open = layer, hidden, ids, weights
        resident, elsewhere = self.residents.get(layer), self._elsewhere[: len(ids)]
        if self.residents:
            divide(
                ids,
                resident.places if resident else self._nowhere,
                self.hot.counts[layer],
                elsewhere,
            )
        if workers := self._workers_for(resident, len(ids)):
            workers.submit(layer, hidden, elsewhere if resident else ids, weights)

    def wait(self, out: Tensor) -> None:
        layer, hidden, ids, weights = self._open
        resident = self.residents.get(layer)
        workers = self._workers_for(resident, len(ids))
        if workers and not resident:
            return workers.wait(out)
        own = self._layers[layer]
        parts = Parts(self._ops.scratch, hidden, ids, self._experts, own.packed.width)
        if resident:
            parts.compute(own.stacks(resident.rows), resident.members, resident.places)
        if workers:
            workers.wait(out)
            return parts.combine(weights, out, self._elsewhere)
        if not (resident and resident.complete):
            self._stream(layer, resident, parts)
        parts.combine(weights, out)

    def _workers_for(self, resident: ResidentExperts | None, tokens: int) -> Experts | None:
        if resident and resident.complete:
            return None
        if tokens <= GRAPH_TOKENS:
            return self.mailbox or self.relay
        return self.relay if tokens < self.stream_from else None

    def _stream(self, layer: int, resident: ResidentExperts | None, parts: Parts) -> None:
        own = self._layers[layer]
        cold = np.setdiff1d(np.arange(self._experts), resident.held if resident else []).tolist()
        for members, rows in self.ring.carry(layer, own.packed, cold):
            parts.compute(own.stacks(rows), members)
            self.streamed_bytes += rows.numel()
