"""Two open calls, so that attention and the experts can work at once."""

from collections import deque
from typing import Protocol, runtime_checkable

from moeray.kernels.ops import Tensor
from moeray.workers.models.experts import Experts


@runtime_checkable
class Pipelined(Experts, Protocol):
    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Like `submit`, but behind the calls that are open. `wait` takes the oldest."""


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


class OneStep:
    """The experts as both halves of a step see them: only its first call drops what is open."""

    def __init__(self, experts: Experts) -> None:
        self._experts = pipelined(experts)
        self._start = self._experts.submit

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._start(layer, hidden, ids, weights)
        self._start = self._experts.enqueue

    def wait(self, out: Tensor) -> None:
        self._experts.wait(out)
