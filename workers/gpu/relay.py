"""Reaching the expert workers through the host, for batches that the GPU's mailbox cannot take."""

import numpy as np
from torch import Tensor

from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.models.experts import Experts
from moeray.workers.planning.plan import RELAY_TOKENS


class Relay:
    """An `Experts` on the device's tensors, made of one on the host's."""

    def __init__(self, ops: CudaOps, experts: Experts) -> None:
        self._ops, self._experts = ops, experts

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._layer, self._inputs = layer, (hidden, ids, weights)
        self._send(0)

    def wait(self, out: Tensor) -> None:
        for first in range(0, len(out), RELAY_TOKENS):
            if first:
                self._send(first)
            piece = out[first : first + RELAY_TOKENS]
            total = np.empty(piece.shape, np.float32)
            self._experts.wait(total)
            self._ops.write(total, piece)

    def _send(self, first: int) -> None:
        self._borrowed = [self._ops.read(x[first : first + RELAY_TOKENS]) for x in self._inputs]
        self._experts.submit(self._layer, *self._borrowed)
