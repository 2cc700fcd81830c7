"""What a layer asks of its mixer in a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from moeray.kernels.ops import REWIND_TOKENS, RING_ROWS, Batch, Ops, Tensor
from moeray.workers.spec import MixerSpec, Rope, SequenceArray

Spec = TypeVar("Spec", bound=MixerSpec)
HEAD_STEP = 32  # the kernels take heads, and parts of them, in multiples of this


@dataclass(frozen=True)
class MixerBuffers:
    """One step's tensors, each with a row for each token."""

    batch: Batch
    hidden: Tensor  # the input
    cos_sin: Mapping[Rope, Tensor]
    own: Mapping[str, Tensor]  # those that it declared
    out: Tensor


class Mixer(ABC, Generic[Spec]):
    """A step calls `project`, `store` and `mix`, in that order.

    The calls are recorded and replayed, so they may only call `ops`, and never read a tensor.
    """

    def __init__(self, spec: Spec, state: Mapping[str, Tensor]) -> None:
        """`state` has the arrays that it declared, each [pages or slots, rows, dims]."""
        self.spec, self.state = spec, state

    @abstractmethod
    def project(self, ops: Ops, b: MixerBuffers, queries: bool = True) -> None:
        """From `hidden` to its own buffers. Without `queries`, only what `store` needs."""

    def store(self, ops: Ops, b: MixerBuffers) -> None:
        """Put the buffer of each paged array's name into that array."""
        for name in self.spec.paged_arrays():
            ops.store(b.own[name], b.batch, self.state[name])

    @abstractmethod
    def mix(self, ops: Ops, b: MixerBuffers) -> None:
        """Fill `out`."""


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], heads, -1)


def rotate_ends(ops: Ops, b: MixerBuffers, x: Tensor, heads: int, rope: Rope) -> None:
    """Turn the last values of each head."""
    ops.rotate(by_head(x, heads)[:, :, -rope.dims :], b.cos_sin[rope], rope.adjacent_pairs)


def ring_array(reach: int, dims: int, lasting: int | None = None) -> SequenceArray:
    """For `Ops.remember`. Of a short ring, only the `lasting` newest rows count after a page."""
    if reach > REWIND_TOKENS:  # pages end anywhere in such a ring
        return SequenceArray(reach + REWIND_TOKENS, dims, reach + REWIND_TOKENS)
    return SequenceArray(RING_ROWS, dims, reach if lasting is None else lasting)


def unsupported_heads(*sizes: int) -> str | None:
    for size in sizes:
        if size % HEAD_STEP:
            return f"{size} values in part of a head, no multiple of {HEAD_STEP}"
    return None
