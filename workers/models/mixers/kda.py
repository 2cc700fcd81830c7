"""Kimi delta attention (KDA): the gated delta net, with a decay for each channel of a key."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.mixers.delta_net import DeltaNetSpec, DeltaRule
from moeray.workers.models.mixers.mixer import MixerBuffers
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import Buffer, Weight

CONVOLUTIONS = [f"ssm_conv1d_{part}" for part in "qkv"]


@dataclass(frozen=True)
class KdaSpec(DeltaNetSpec):
    """Decays and output gates each come through a rank as wide as a head."""

    joined_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        "attn_qkv": [f"attn_{part}" for part in "qkv"],
        "ssm_conv1d": CONVOLUTIONS,
    }

    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        heads, dims, wide = self.value_heads, self.head_dims, self.value_dims
        return {
            **{f"attn_{part}": Weight(wide, hidden) for part in "qkv"},
            **dict.fromkeys(CONVOLUTIONS, Weight(1, wide * self.taps)),
            **{f"ssm_{part}_a": Weight(dims, hidden, "q8") for part in "fg"},
            **{f"ssm_{part}_b": Weight(wide, dims, "q8") for part in "fg"},
            "ssm_beta": Weight(heads, hidden, "exact"),
            "ssm_a": Weight(1, heads),
            "ssm_dt.bias": Weight(1, wide),
            "ssm_norm": Weight(1, dims),
            "attn_output": Weight(hidden, wide),
        }

    def buffers(self) -> dict[str, Buffer]:
        gates = Buffer(self.value_heads + self.value_dims)
        return super().buffers() | {"delta_gates": gates, "ranks": Buffer(2 * self.head_dims)}


class Kda(DeltaRule):
    def __init__(self, spec: KdaSpec, weights: WeightSource, state: Mapping[str, Tensor]) -> None:
        taps = np.concatenate([weights.floats(name) for name in CONVOLUTIONS])
        super().__init__(spec, weights, state, taps, "attn_output")
        self._inputs = [weights.matrix(f"attn_{part}") for part in "qkv"]
        self._downs, self._ups = ([weights.matrix(f"ssm_{n}_{end}") for n in "fg"] for end in "ab")
        self._rates = weights.matrix("ssm_beta")

    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        spec, x, gates = self.spec, b.own["queries"], b.own["delta_gates"]
        wide, dims, heads = spec.value_dims, spec.head_dims, spec.value_heads
        *inputs, output_gates = (x[:, at : at + wide] for at in range(0, 4 * wide, wide))
        ranks = b.own["ranks"][:, :dims], b.own["ranks"][:, dims:]
        products = zip((*self._inputs, *self._downs), (*inputs, *ranks), strict=True)
        ops.project(b.hidden, *products, (self._rates, gates[:, :heads]))
        for rank, up, out in zip(ranks, self._ups, (gates[:, heads:], output_gates), strict=True):
            ops.project(rank, (up, out))
