"""The seam between attention and the routed experts."""

from typing import Protocol, runtime_checkable

from moeray.kernels.ops import Tensor


class Experts(Protocol):
    """Routed experts: in this process, in others, or on a GPU. One call is open at a time."""

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Start the weighted sum of each token's experts.

        `hidden` is [tokens, width] float32; `ids` (int32) and `weights` (float32) are
        [tokens, active]. A negative id is skipped. All three are borrowed until `wait` returns.
        A call that a failed step has left open is dropped.
        """

    def wait(self, out: Tensor) -> None:
        """Write the sum to `out`, [tokens, width] float32.

        Fails with ExpertsUnavailable, never with a partial sum; retrying is safe.
        """


@runtime_checkable
class Pipelined(Experts, Protocol):
    """With two open calls, attention and the experts can work at once."""

    def enqueue(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Like `submit`, but behind the calls that are open. `wait` takes the oldest."""


class OneStep:
    """The experts as both halves of a step see them: only its first call drops what is open."""

    def __init__(self, experts: Experts) -> None:
        assert isinstance(experts, Pipelined)
        self._experts, self._start = experts, experts.submit

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._start(layer, hidden, ids, weights)
        self._start = self._experts.enqueue

    def wait(self, out: Tensor) -> None:
        self._experts.wait(out)
