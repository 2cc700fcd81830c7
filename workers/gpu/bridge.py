"""Copies from one GPU to another, through pinned memory.

That needs no path from card to card, which some boards lack and some get wrong.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from moeray.kernels.gpu.scratch import Scratch
from moeray.kernels.matrix import allocate
from moeray.workers.gpu.pinned import Pinned
from moeray.workers.planning.plan import BRIDGE_BYTES


class Bridge:
    """One piece leaves the source while the one before it reaches the target."""

    def __init__(self, device: torch.device) -> None:
        self._streams = torch.get_device_module(device)
        self._pinned = Pinned(allocate(BRIDGE_BYTES), device)
        # Each with the event from which it is free.
        self._halves: deque[tuple[Tensor, Any]] = deque(
            (half, None) for half in self._pinned.bytes.chunk(2)
        )

    def copy(self, source: Tensor, target: Tensor, adding: Scratch | None = None) -> None:
        """With `adding`, the scratch memory of the target's card, it adds instead."""
        leaving, arriving = (self._streams.current_stream(x.device) for x in (source, target))
        most = min(BRIDGE_BYTES // 2, adding.nbytes if adding else BRIDGE_BYTES)
        rows = most // source[0].nbytes
        for piece, to in zip(source.split(rows), target.split(rows), strict=True):
            half, free = self._halves.popleft()
            staged = half[: piece.nbytes].view(piece.dtype).view(piece.shape)
            if free is not None:
                leaving.wait_event(free)
            staged.copy_(piece, non_blocking=True)
            arriving.wait_stream(leaving)
            if adding:
                to.add_(adding.take(to.dtype, to.shape)[0].copy_(staged, non_blocking=True))
            else:
                to.copy_(staged, non_blocking=True)
            self._halves.append((half, arriving.record_event()))
