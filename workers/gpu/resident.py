"""One layer's experts on the GPU, and those that stay in its memory."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.gpu.experts import ExpertStacks
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.stack import Stack
from moeray.kernels.matrix import allocate
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.packed import BIAS_NAMES, PART_NAMES, PackedExpert
from moeray.workers.gpu.ring import Ring


class LayerExperts:
    """What a layer's experts have in common, wherever their matrices come from."""

    def __init__(self, weights: WeightLoader, index: int, packed: PackedExpert) -> None:
        self.index, self.packed, self.weights = index, packed, weights.layer(index)
        self._biases = [self.weights.vector(name) for name in BIAS_NAMES if name in self.weights]

    def on(self, device: torch.device) -> "LayerExperts":
        """For a card that helps with this layer."""
        moved = copy.copy(self)
        moved._biases = [b if b.device == device else b.cpu().to(device) for b in self._biases]
        return moved

    def stacks(self, rows: Tensor) -> ExpertStacks:
        """`rows` holds one expert's bytes in each."""
        gate, up, down = (
            Stack(layout_of(part.format), part.rows, part.columns, rows[:, part.span], biases)
            for part, biases in zip_longest(self.packed.parts, self._biases)
        )
        return ExpertStacks(gate, up, down, self.weights.spec.activation)

    def read(self, expert: int, counted: bool = False) -> Tensor:
        """Its bytes, from the checkpoint to the host. Any thread may ask."""
        progress = self.weights.progress if counted else None
        weights = replace(self.weights, progress=progress, memory=allocate)
        parts = (weights.packed(f"{name}.{expert}").panels.ravel() for name in PART_NAMES)
        return torch.from_numpy(np.concatenate(list(parts)))


class ResidentExperts:
    """Its tables are changed in place, so a recorded graph follows them."""

    def __init__(self, layer: LayerExperts, places: int, device: torch.device) -> None:
        self.layer, experts = layer, layer.weights.spec.routing.experts
        self.rows = torch.zeros((places, layer.packed.nbytes), dtype=torch.uint8, device=device)
        self.complete = places == experts
        self.held = np.arange(places, dtype=np.int32)  # each place's expert
        self.members = torch.empty(places, dtype=torch.int32, device=device)  # the same
        self.places = torch.empty(experts, dtype=torch.int32, device=device)  # or -1
        self._publish()

    def load(self) -> None:
        """Fill it from the checkpoint, so that the experts need no copy in this host's RAM."""
        held = self.held.tolist()
        self.put(held, held, (self.layer.read(expert, self.complete) for expert in held))

    def fetch(self, ring: Ring, places: Sequence[int], experts: Sequence[int]) -> None:
        groups = ring.carry(self.layer.index, self.layer.packed, experts)
        self.put(places, experts, (row for _, rows in groups for row in rows))

    def put(self, places: Sequence[int], experts: Sequence[int], rows: Iterable[Tensor]) -> None:
        """Put `experts` in `places`. If `rows` fails midway, the tables are still true."""
        try:
            for row, place, expert in zip(rows, places, experts, strict=True):
                self.rows[place].copy_(row)
                self.held[place] = expert
        finally:
            self._publish()

    def _publish(self) -> None:
        places = np.full(len(self.places), -1, np.int32)
        places[self.held] = np.arange(len(self.held))
        self.members.copy_(torch.from_numpy(self.held))
        self.places.copy_(torch.from_numpy(places))
