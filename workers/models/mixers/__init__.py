"""The kinds of mixer. Each file has a kind's `MixerSpec`, and the `Mixer` that runs it."""

from collections.abc import Callable, Mapping
from typing import Any

from moeray.kernels.ops import Tensor
from moeray.workers.models.mixers.compressed import CompressedAttention, CompressedSpec
from moeray.workers.models.mixers.delta_net import DeltaNet, DeltaNetSpec
from moeray.workers.models.mixers.grouped import GroupedAttention, GroupedSpec
from moeray.workers.models.mixers.kda import Kda, KdaSpec
from moeray.workers.models.mixers.latent import LatentAttention, LatentSpec
from moeray.workers.models.mixers.mixer import Mixer
from moeray.workers.models.mixers.pooled import PooledAttention, PooledSpec
from moeray.workers.models.mixers.pooled_latent import PooledLatentAttention, PooledLatentSpec
from moeray.workers.models.mixers.sliding import SlidingAttention, SlidingSpec
from moeray.workers.models.mixers.sparse import SparseAttention, SparseSpec
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import MixerSpec

MIXERS: dict[type[MixerSpec], Callable[[Any, WeightSource, Mapping[str, Tensor]], Mixer[Any]]] = {
    CompressedSpec: CompressedAttention,
    DeltaNetSpec: DeltaNet,
    GroupedSpec: GroupedAttention,
    KdaSpec: Kda,
    LatentSpec: LatentAttention,
    PooledSpec: PooledAttention,
    PooledLatentSpec: PooledLatentAttention,
    SlidingSpec: SlidingAttention,
    SparseSpec: SparseAttention,
}
