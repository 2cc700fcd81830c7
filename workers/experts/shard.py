"""One worker's slice of the routed experts that its host holds."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.matrix import allocate
from moeray.kernels.ops import Tensor
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.convoy import drop_cached
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.errors import ExpertsUnavailable, UserError
from moeray.workers.experts.loader import Expert, Held, Loader
from moeray.workers.experts.parts import ShardSlice

COUNTERS = "expert_calls", "expert_tokens", "expert_seconds", "expert_bytes"
Batches: TypeAlias = Generator[dict[int, Expert], None, None]


def require_experts(checkpoint: Checkpoint) -> None:
    if not checkpoint.spec.expert_layers:
        raise UserError(
            f"{checkpoint.files[0]} has no routed experts for an expert host to hold. "
            "Serve it without expert hosts."
        )


def expert_bytes(
    checkpoint: Checkpoint, quantize: Quantize, layers: Iterable[int] | None = None
) -> int:
    """The RAM that one expert id takes on a host, in all its layers and slices."""
    require_experts(checkpoint)
    return ShardSlice(checkpoint, quantize=quantize).nbytes(layers, [0])


class Shard(ABC):
    """A slice of the experts. The results of all the slices add up to the experts' sum."""

    native: "_native.Shard | _native.Pager"

    def __init__(self, loader: Loader) -> None:
        self.share, self.threads, self.spec = loader.share, loader.threads, loader.share.spec
        self._loader = loader

    @property
    @abstractmethod
    def loaded(self) -> bool: ...

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def batches(self, layer: int, experts: Sequence[int]) -> Batches:
        """Its matrices of these, first all that are in RAM. Each lasts until the next comes."""

    def compute(
        self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        """Raises ExpertsUnavailable if `ids` names an expert that is not held."""
        self.native.compute(self.threads, layer, hidden, ids, weights, out)

    def counters(self) -> dict[str, float]:
        """Since it started, whichever transport brought the calls."""
        counted = dict(zip(COUNTERS, self.native.counters(), strict=True))
        return {**counted, "expert_loaded_bytes": self._loader.nbytes}


class ExpertShard(Shard):
    """All in RAM. It starts out holding `experts`, or all: each id's in every one of `layers`."""

    native: "_native.Shard"

    def __init__(
        self,
        loader: Loader,
        layers: Iterable[int] | None = None,
        experts: Collection[int] | None = None,
    ) -> None:
        super().__init__(loader)
        spec = self.spec
        self.layers = tuple(spec.expert_layers if layers is None else layers)
        self.held: frozenset[int] = frozenset()
        self.native = _native.Shard(spec.hidden, {}, spec.activation)
        self._matrices: Held = {}
        self._changing = threading.Lock()
        self.hold(range(spec.routing.experts) if experts is None else experts)

    @property
    def loaded(self) -> bool:
        return len(self.held) == self.spec.routing.experts

    def load(self) -> None:
        self.hold(range(self.spec.routing.experts))

    def hold(self, experts: Collection[int]) -> None:
        """Load those that are missing, then release the others. Calls are served all the while.

        If loading fails, it holds what it held before.
        """
        wanted, ids = frozenset(experts), range(self.spec.routing.experts)
        if not wanted.issubset(ids):
            raise ValueError(f"The model's experts are 0 to {ids[-1]}.")
        with self._changing:
            matrices = {key: own for key, own in self._matrices.items() if key[1] in wanted}
            matrices |= self._load(sorted(wanted - self.held))
            self.native.hold(
                {layer: [matrices.get((layer, id)) for id in ids] for layer in self.layers}
            )
            self._matrices, self.held = matrices, wanted

    def batches(self, layer: int, experts: Sequence[int]) -> Batches:
        yield {id: self._matrices[layer, id] for id in experts}

    def drop_cached(self, expert: int) -> None:
        """From the page cache, once every slice of it has been loaded."""
        for layer in self.layers:
            for part in ShardSlice(self.share.checkpoint).parts(layer, expert):
                drop_cached(part.stored)

    def _load(self, experts: list[int]) -> Held:
        """Each id has a mapping of its own, which goes back to the system with its last matrix."""
        sizes = [self.share.sizes(layer, experts) for layer in self.layers]
        places: dict[tuple[int, int], NDArray[np.uint8]] = {}
        for id, own in zip(experts, zip(*sizes, strict=True), strict=False):
            runs = np.split(allocate(sum(own)), np.cumsum(own[:-1], dtype=int))
            places |= {(layer, id): run for layer, run in zip(self.layers, runs, strict=True)}
        parts = {key: self.share.parts(*key) for key in places}
        held = self._loader.load(parts, places, lambda: self.native.counters()[0])
        for key, biases in self._loader.biases(places):
            held[key].append(biases)
        return held


_native.raise_when_unavailable(ExpertsUnavailable)
