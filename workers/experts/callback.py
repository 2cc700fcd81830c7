"""Experts whose transport is written in Python."""

from moeray.kernels.cpu import Pool
from moeray.kernels.ops import Tensor
from moeray.workers.models.experts import Experts
from moeray.workers.models.pipelined import pipelined


class CallbackExperts:
    """Lets a recorded step call an `Experts` that is not native."""

    def __init__(self, pool: Pool, experts: Experts) -> None:
        self._pool = pool
        self._experts = pipelined(experts)

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        experts = self._experts
        self._pool.call(lambda: experts.submit(layer, hidden, ids, weights))

    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        experts = self._experts
        self._pool.call(lambda: experts.enqueue(layer, hidden, ids, weights))

    def wait(self, out: Tensor) -> None:
        experts = self._experts
        self._pool.call(lambda: experts.wait(out))
