"""Letting a GPU reach shared memory."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray


class Pinned:
    """Keeps the memory mapped, and registered with CUDA, for as long as it lives."""

    def __init__(self, memory: NDArray[np.uint8], device: torch.device) -> None:
        self.bytes = torch.from_numpy(memory)
        self.address = memory.ctypes.data
        if device.type == "cuda":
            cudart = torch.cuda.cudart()
            torch.cuda.check_error(cudart.cudaHostRegister(self.address, memory.nbytes, 0))
            weakref.finalize(self, _release, memory).atexit = False


def _release(memory: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
