"""One layer's experts on the GPU, and those that stay in its memory."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.gpu.experts import ExpertStacks
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.stack import Stack
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.packed import BIAS_NAMES, PART_NAMES, PackedExpert
from moeray.workers.gpu.ring import Ring


class LayerExperts:
    """What a layer's experts have in common, wherever their matrices come from."""

    def __init__(self, weights: WeightLoader, packed: PackedExpert) -> None:
        self.packed, self._activation = packed, weights.spec.activation
        self._biases = [weights.vector(name) for name in BIAS_NAMES if name in weights]

    def stacks(self, rows: Tensor) -> ExpertStacks:
        """`rows` holds one expert's bytes in each."""
        gate, up, down = (
            Stack(layout_of(part.format), part.rows, part.columns, rows[:, part.span], biases)
            for part, biases in zip_longest(self.packed.parts, self._biases)
        )
        return ExpertStacks(gate, up, down, self._activation)


class ResidentExperts:
    """Its tables are changed in place, so a recorded graph follows them."""

    def __init__(
        self, layer: int, packed: PackedExpert, places: int, experts: int, device: torch.device
    ) -> None:
        self._layer, self._packed = layer, packed
        self.rows = torch.zeros((places, packed.nbytes), dtype=torch.uint8, device=device)
        self.complete = places == experts
        self.held = np.arange(places, dtype=np.int32)  # each place's expert
        self.members = torch.empty(places, dtype=torch.int32, device=device)  # the same
        self.places = torch.empty(experts, dtype=torch.int32, device=device)  # or -1
        self._publish()

    def load(self, weights: WeightLoader) -> None:
        """Fill it from the checkpoint, so that the experts need no copy in RAM."""
        for row, expert in zip(self.rows, self.held, strict=True):
            for name, part in zip(PART_NAMES, self._packed.parts, strict=True):
                row[part.span].copy_(weights.matrix(f"{name}.{expert}").data[0])

    def fetch(self, ring: Ring, places: Sequence[int], experts: Sequence[int]) -> None:
        """Put `experts` in `places`. If the ring fails midway, the tables are still true."""
        moves = iter(zip(places, experts, strict=True))
        try:
            for _, rows in ring.carry(self._layer, self._packed, experts):
                for row, (place, expert) in zip(rows, moves, strict=False):
                    self.rows[place].copy_(row)
                    self.held[place] = expert
        finally:
            self._publish()

    def _publish(self) -> None:
        places = np.full(len(self.places), -1, np.int32)
        places[self.held] = np.arange(len(self.held))
        self.members.copy_(torch.from_numpy(self.held))
        self.places.copy_(torch.from_numpy(places))
