"""Working memory that operations share, so that a step allocates nothing of any size."""

import math

import torch
from torch import Tensor

ALIGNMENT = 256


class Scratch:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self._bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)

    def take(self, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
        """One tensor per shape, holding anything. They are valid until the next call."""
        tensors, start = [], 0
        for shape in shapes:
            end = start + math.prod(shape) * dtype.itemsize
            if end > self.nbytes:
                raise ValueError(f"{shapes} of {dtype} exceed {self.nbytes} bytes of scratch")
            tensors.append(self._bytes[start:end].view(dtype).view(shape))
            start = -(-end // ALIGNMENT) * ALIGNMENT
        return tensors
