"""Letting a GPU reach shared memory."""

import ctypes
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

PORTABLE = 1  # pinned for every card


def select(device: torch.device) -> None:
    """It is a setting of each thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class Pinned:
    """Keeps the memory mapped, and registered with CUDA, for as long as it lives."""

    def __init__(self, memory: NDArray[np.uint8], device: torch.device) -> None:
        self.bytes = torch.from_numpy(memory)
        self.address = memory.ctypes.data  # as the device sees it
        if device.type == "cuda":
            cudart = torch.cuda.cudart()
            torch.cuda.check_error(cudart.cudaHostRegister(self.address, memory.nbytes, PORTABLE))
            weakref.finalize(self, _release, memory).atexit = False
            self.address = _on_device(self.address)


def _on_device(address: int) -> int:
    """Not every driver maps registered memory at the host's address, and torch does not ask."""
    found = ctypes.c_uint64()
    ask = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2
    if status := ask(ctypes.byref(found), ctypes.c_void_p(address), 0):
        raise RuntimeError(f"The GPU cannot reach shared memory: CUDA driver error {status}.")
    return found.value


def _release(memory: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
