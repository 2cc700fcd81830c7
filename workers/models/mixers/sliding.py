"""Grouped attention over a sliding window. Its rows are in the sequence's slot, and in no page."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from moeray.kernels.gpu.backend import AttentionKind
from moeray.kernels.ops import Ops, SlidingWindow, Tensor
from moeray.workers.models.mixers.grouped import GroupedAttention, GroupedSpec
from moeray.workers.models.mixers.mixer import MixerBuffers, ring_array
from moeray.workers.spec import Facts, MixerSpec, PagedArray, SequenceArray


@dataclass(frozen=True)
class SlidingSpec(GroupedSpec):
    window: int = field(kw_only=True)  # tokens, with the one that attends

    def paged_arrays(self) -> dict[str, PagedArray]:
        return {}

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        return {"window": ring_array(self.window - 1, 2 * self.key_dims)}

    def facts(self, mixers: Sequence[MixerSpec]) -> Facts:
        return super().facts(mixers) | {"window": self.window}

    def operations(self, depth: int, expanded: bool = False) -> int:
        return super().operations(min(depth, self.window))

    def gpu_attention(self) -> AttentionKind:
        return "a sliding window"


class SlidingAttention(GroupedAttention[SlidingSpec]):
    def _attend(self, ops: Ops, b: MixerBuffers, queries: Tensor, out: Tensor) -> None:
        window = SlidingWindow(b.own["kv"], self.state["window"], self.spec.window)
        ops.attend_window(queries, window, b.batch, self._sinks, self.spec.scale, out)
        ops.remember(window.rows, window.size - 1, window.ring, b.batch)
