"""The host's end of a copy to or from the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LARGEST_BYTES = 16 << 20  # torch keeps pinned memory for good, so larger copies stay pageable
AHEAD_BYTES = 8 << 20  # between two marks in the stream


class Staging:
    """Pinned memory, so that a copy is only queued.

    torch reuses a pinned block once the copies that it was in have run, and no sooner. So the
    host may get ahead of the device, here by up to two marks.
    """

    def __init__(self, device: torch.device, mark: Any) -> None:
        self._device, self._mark, self._unmarked = device, mark, 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        small = math.prod(shape) * dtype.itemsize <= LARGEST_BYTES
        return torch.empty(shape, dtype=dtype, pin_memory=small and self._device.type == "cuda")

    def holding(self, values: NDArray[Any]) -> Tensor:
        """A copy, which the caller sends to the device at once."""
        if self._unmarked >= AHEAD_BYTES:
            self._mark.synchronize()  # the work since then keeps the device busy
            self._mark.record(torch.get_device_module(self._device).current_stream(self._device))
            self._unmarked = 0
        self._unmarked += values.nbytes
        staged = self.empty(values.shape, getattr(torch, values.dtype.name))
        np.copyto(staged.numpy(), values)
        return staged
