"""One card's work on the routed experts of a large batch, whichever card has the layer."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.gpu.experts import Routed, SortedPairs
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.gpu.pinned import select
from moeray.workers.gpu.resident import LayerExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.models.step import Capacity
from moeray.workers.planning.division import Ids
from moeray.workers.spec import ModelSpec


class Streamer:
    """Its `rows` are those of a long step, which may be paused, and then those of any other."""

    def __init__(
        self, ops: CudaOps, spec: ModelSpec, capacity: Capacity, ring: Ring | None
    ) -> None:
        self.ops, self.ring = ops, ring
        self._experts, self._long = spec.routing.experts, capacity.long_step_tokens
        self._step_tokens = capacity.step_tokens
        tokens = (self._long + self._step_tokens) * bool(self._experts)
        self.rows = Routed(
            ops.zeros((tokens, spec.hidden), "bfloat16"),
            ops.zeros((tokens, spec.routing.active), "int32"),
            ops.zeros((tokens, spec.routing.active)),
            ops.zeros((tokens, spec.hidden)),
        )
        self.evict: Callable[[], None] = lambda: None  # a paused step that has the first rows
        self.streamed_bytes = 0

    def claim(self, tokens: int) -> Routed:
        """Its rows from where that many are free."""
        if tokens <= self._step_tokens:
            return self.rows[self._long :]
        self.evict()
        return self.rows

    def among(self, experts: Ids) -> Tensor:
        """Whether each id is one of those. The last entry answers for -1."""
        table = np.zeros(self._experts + 1, np.bool_)
        table[experts] = True
        return torch.from_numpy(table).to(self.ops.device, non_blocking=True)

    def stream(
        self, layer: LayerExperts, batch: Routed, experts: Ids, counts: NDArray[np.int32]
    ) -> Iterator[None]:
        """Add those experts to the batch's sums. It yields after each group, for other cards."""
        assert self.ring
        select(self.ops.device)
        layer = layer.on(self.ops.device)
        pairs, own, rank = SortedPairs(batch, self.among(experts)), counts[experts].tolist(), 0
        for members, rows in self.ring.carry(layer.index, layer.packed, experts.tolist()):
            group, own = own[: len(rows)], own[len(rows) :]
            ranks = range(rank, rank := rank + sum(group))
            pairs.add(self.ops.scratch, layer.stacks(rows), members, ranks, max(group))
            self.streamed_bytes += rows.numel()
            yield
            select(self.ops.device)

    def rehearse(self, layer: LayerExperts, tokens: int) -> None:
        """Compute that many pairs, with a group of blank experts."""
        assert self.ring
        select(self.ops.device)
        batch = self.claim(tokens)[:tokens]
        if not (count := min(self.ring.group_size(layer.packed), self._experts)):
            return  # a layer that is never streamed
        _, rows = self.ring.slots[0].group(layer.packed, count)
        members = torch.arange(count, dtype=torch.int32, device=self.ops.device)
        batch.ids.fill_(-1)
        batch.ids[:, 0] = members[torch.arange(tokens, device=self.ops.device) % count]
        pairs = SortedPairs(batch, self.among(np.arange(count)))
        stacks = layer.on(self.ops.device).stacks(rows.zero_())
        pairs.add(self.ops.scratch, stacks, members, range(tokens), tokens)
        self.ops.wait()  # before the ring's own stream writes there
