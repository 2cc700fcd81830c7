"""A part of compressed attention: it turns each group of tokens into one normed row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moeray.kernels.ops import Ops, Tensor, Weights
from moeray.workers.models.mixers.mixer import MixerBuffers, ring_array
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, SequenceArray, Weight


@dataclass(frozen=True)
class CompressorSpec:
    name: str  # of its tensors, its buffer and its state
    dims: int
    group: int  # tokens. A group of one is not averaged.
    overlaps: bool  # a row also takes in the group before
    biased: bool  # by a token's place in its group

    @property
    def width(self) -> int:
        """Of a token's values, and of its gates."""
        return self.dims * (1 + self.overlaps)

    def tensors(self, hidden: int) -> dict[str, Weight]:
        parts = {"kv": Weight(self.width, hidden, "q8"), "norm": Weight(1, self.dims)}
        if self.group > 1:
            parts["gate"] = parts["kv"]
        if self.biased:
            parts["ape"] = Weight(self.group, self.width, "exact")
        return {f"{self.name}_{part}": weight for part, weight in parts.items()}

    def buffers(self) -> dict[str, Buffer]:
        return {self.name: Buffer(2 * self.width)}

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        if self.group == 1:
            return {}
        reach = self.group * (1 + self.overlaps) - 1
        return {self.name: ring_array(reach, 2 * self.width, lasting=self.group * self.overlaps)}


class Compressor:
    def __init__(
        self, spec: CompressorSpec, weights: WeightSource, state: Mapping[str, Tensor], eps: float
    ) -> None:
        self._spec, self._eps, name = spec, eps, spec.name
        parts = ("kv", "gate") if spec.group > 1 else ("kv",)
        self._matrices = [weights.matrix(f"{name}_{part}") for part in parts]
        self._norm, self._history = weights.vector(f"{name}_norm"), state.get(name)
        unbiased = np.zeros((spec.group, spec.width), np.float32)
        self._biases = weights.constant(weights.floats(f"{name}_ape") if spec.biased else unbiased)

    def products(self, b: MixerBuffers) -> list[tuple[Weights, Tensor]]:
        """From `hidden`. They come before `run`."""
        x, width = b.own[self._spec.name], self._spec.width
        return list(zip(self._matrices, (x[:, :width], x[:, width:]), strict=False))

    def run(self, ops: Ops, b: MixerBuffers, out: Tensor) -> None:
        x = b.own[self._spec.name]
        if self._spec.group > 1:
            ops.compress(x, self._biases, self._history, b.batch, x := out)
        ops.rms_norm(x[:, : self._spec.dims], self._norm, self._eps, out)
