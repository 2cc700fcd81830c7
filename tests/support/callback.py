"""Experts that a test writes in Python."""

from collections import deque

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import Tensor
from moeray.workers.models.experts import Experts, Pipelined


class InTurn:
    """A `Pipelined` made of experts that take one call at a time."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self._calls: deque[tuple[int, Tensor, Tensor, Tensor]] = deque()

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._calls.clear()
        self.enqueue(layer, hidden, ids, weights)

    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._calls.append((layer, hidden, ids, weights))
        if len(self._calls) == 1:
            self._experts.submit(*self._calls[0])

    def wait(self, out: Tensor) -> None:
        self._experts.wait(out)
        self._calls.popleft()
        if self._calls:
            self._experts.submit(*self._calls[0])


def pipelined(experts: Experts) -> Pipelined:
    return experts if isinstance(experts, Pipelined) else InTurn(experts)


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
