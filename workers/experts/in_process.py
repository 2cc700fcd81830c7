"""Experts that need no transport."""

from moeray.kernels.ops import Tensor
from moeray.workers.experts.shard import Shard


class InProcessExperts:
    """An `Experts` that runs on the decoder's own threads."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._open = layer, hidden, ids, weights

    def wait(self, out: Tensor) -> None:
        self._shard.compute(*self._open, out)
