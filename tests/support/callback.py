"""Experts that a test writes in Python."""

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import Tensor
from moeray.workers.models.experts import Experts
from moeray.workers.models.pipelined import pipelined


class CallbackExperts:
    """Lets a recorded step call an `Experts` that is not native."""

    def __init__(self, threads: ThreadPool, experts: Experts) -> None:
        self._threads = threads
        self._experts = pipelined(experts)

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        experts = self._experts
        self._threads.call(lambda: experts.submit(layer, hidden, ids, weights))

    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        experts = self._experts
        self._threads.call(lambda: experts.enqueue(layer, hidden, ids, weights))

    def wait(self, out: Tensor) -> None:
        experts = self._experts
        self._threads.call(lambda: experts.wait(out))
