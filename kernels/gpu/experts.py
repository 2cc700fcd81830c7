"""Routed experts on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.activation import Activation
from moeray.kernels.gpu import routing
from moeray.kernels.gpu.ops import operand_type
from moeray.kernels.gpu.scratch import Scratch
from moeray.kernels.gpu.stack import Choices, Groups, Stack, multiply_matrices, multiply_vectors

# A decode batch rarely gives an expert two tokens, and the vector kernel needs no sorting.
VECTOR_TOKENS = 16


@dataclass(frozen=True)
class ExpertStacks:
    gate: Stack
    up: Stack
    down: Stack
    activation: Activation


def divide(ids: Tensor, slots: Tensor, counts: Tensor, elsewhere: Tensor) -> None:
    """Add `ids` to `counts`, and copy them to `elsewhere`, with -1 for those that have a slot."""
    tokens, active = ids.shape
    routing.divide[(tokens,)](ids, slots, counts, elsewhere, active, padded(active), num_warps=1)


class Parts:
    """What each of a token's experts makes of it. It holds the scratch memory while it lives."""

    def __init__(
        self, scratch: Scratch, hidden: Tensor, ids: Tensor, experts: int, width: int
    ) -> None:
        tokens, active = ids.shape
        rounded, self._inner, self._parts = scratch.take(
            operand_type(tokens),
            hidden.shape,
            (tokens, active, width),
            (tokens, active, hidden.shape[1]),
        )
        if rounded.dtype != hidden.dtype:
            hidden = rounded.copy_(hidden)
        self._hidden = hidden[:, None].expand(-1, active, -1)
        self._ids = ids
        if tokens > VECTOR_TOKENS:
            ordered, self._pairs = torch.sort(ids.view(-1))
            every = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
            self._starts = torch.searchsorted(ordered, every, out_int32=True)

    def compute(self, stacks: ExpertStacks, members: Tensor, slots: Tensor | None = None) -> None:
        """Do the work of the experts in `stacks`.

        `members` gives each matrix's expert. `slots` is its inverse, which batches of at most
        VECTOR_TOKENS need.
        """
        for stack, x, out, activation in (
            (stacks.gate, self._hidden, self._inner, None),
            (stacks.up, self._hidden, self._inner, stacks.activation),
            (stacks.down, self._inner, self._parts, None),
        ):
            if len(x) > VECTOR_TOKENS:
                each = cdiv(len(self._pairs), len(self._starts) - 1)
                groups = Groups(members, self._starts, self._pairs, each)
                multiply_matrices(stack, x, out, activation, groups)
            else:
                assert slots is not None
                multiply_vectors(stack, x, out, activation, Choices(self._ids, slots))

    def combine(self, weights: Tensor, out: Tensor, elsewhere: Tensor | None = None) -> None:
        """Write the weighted sum. With `elsewhere`, add only the parts that it marks -1."""
        tokens, active, dims = self._parts.shape
        routing.combine[tokens, cdiv(dims, 1024)](
            self._parts, self._ids, weights, elsewhere, out, out.stride(0), active, dims, 1024
        )
