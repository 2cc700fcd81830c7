"""The seam between attention and the routed experts."""

from typing import Protocol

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
