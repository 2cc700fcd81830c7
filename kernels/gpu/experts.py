"""Routed experts on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from moeray.kernels.activation import Activation
from moeray.kernels.gpu import routing
from moeray.kernels.gpu.ops import operand_type
from moeray.kernels.gpu.scratch import ALIGNMENT, Scratch
from moeray.kernels.gpu.stack import Choices, Groups, Stack, multiply_matrices, multiply_vectors


@dataclass(frozen=True)
class ExpertStacks:
    gate: Stack
    up: Stack
    down: Stack
    activation: Activation

    def products(
        self, x: Tensor, inner: Tensor, out: Tensor
    ) -> list[tuple[Stack, Tensor, Tensor, Activation | None]]:
        return [
            (self.gate, x, inner, None),
            (self.up, x, inner, self.activation),
            (self.down, inner, out, None),
        ]


@dataclass(frozen=True)
class Routed:
    """Tokens on their way through the routed experts. A negative id is skipped."""

    hidden: Tensor  # bfloat16
    ids: Tensor
    weights: Tensor
    sums: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "Routed":
        return Routed(self.hidden[rows], self.ids[rows], self.weights[rows], self.sums[rows])

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden, self.ids, self.weights

    def take(self, *inputs: Tensor) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)


def divide(ids: Tensor, slots: Tensor, counts: Tensor, elsewhere: Tensor) -> None:
    """Add `ids` to `counts`, and copy them to `elsewhere`, with -1 for those that have a slot."""
    tokens, active = ids.shape
    routing.divide[(tokens,)](ids, slots, counts, elsewhere, active, padded(active), num_warps=1)


class Parts:
    """What each of a token's experts makes of it. It holds the scratch memory while it lives.

    It is for decode batches, which rarely give an expert two tokens, and so need no sorting.
    """

    def __init__(
        self, scratch: Scratch, hidden: Tensor, stacks: ExpertStacks, choices: Choices
    ) -> None:
        tokens, active = choices.ids.shape
        rounded, inner, self._parts = scratch.take(
            operand_type(tokens),
            hidden.shape,
            (tokens, active, stacks.gate.rows),
            (tokens, active, hidden.shape[1]),
        )
        if rounded.dtype != hidden.dtype:
            hidden = rounded.copy_(hidden)
        self._ids = choices.ids
        for product in stacks.products(hidden[:, None].expand(-1, active, -1), inner, self._parts):
            multiply_vectors(*product, choices)

    def combine(self, weights: Tensor, out: Tensor, elsewhere: Tensor | None = None) -> None:
        """Write the weighted sum. With `elsewhere`, add only the parts that it marks -1."""
        tokens, active, dims = self._parts.shape
        routing.combine[tokens, cdiv(dims, 1024)](
            self._parts, self._ids, weights, elsewhere, out, out.stride(0), active, dims, 1024
        )


class SortedPairs:
    """The (token, expert) pairs of some experts, ranked by expert.

    A token's sum grows in that order, however the ranks are cut into runs.
    """

    def __init__(self, batch: Routed, own: Tensor) -> None:
        """`own` says of each expert whether it is among them, and ends in False for the id -1."""
        self._batch, ids = batch, batch.ids.view(-1)
        ordered, self._pairs = torch.sort(torch.where(own[ids], ids, len(own)), stable=True)
        self._tokens = self._pairs // batch.ids.shape[1]
        every = torch.arange(len(own), dtype=torch.int32, device=ids.device)
        self._starts = torch.searchsorted(ordered, every, out_int32=True)
        self._places = torch.arange(len(ids), device=ids.device)
        ranks = torch.where(ordered < len(own), self._places, len(ids))
        self._ranks = torch.empty_like(ranks).scatter_(0, self._pairs, ranks)

    def add(
        self, scratch: Scratch, stacks: ExpertStacks, members: Tensor, ranks: range, each: int
    ) -> None:
        """Add those pairs to the sums. `members` gives each matrix's expert, with `each` pairs."""
        batch, width = self._batch, stacks.gate.rows
        active, dims = batch.ids.shape[1], batch.hidden.shape[1]
        most = (scratch.nbytes - ALIGNMENT) // (2 * (dims + width))
        for first in ranks[::most]:
            count = min(most, ranks.stop - first)
            rows, inner = scratch.take(torch.bfloat16, (count, 1, dims), (count, 1, width))
            torch.index_select(batch.hidden, 0, self._tokens[first:][:count], out=rows[:, 0])
            groups = Groups(members, (self._starts - first).clamp(0, count), self._places, each)
            for product in stacks.products(rows, inner, rows):
                multiply_matrices(*product, groups)
            routing.add_parts[count, cdiv(dims, 1024)](
                rows, self._pairs, self._ranks, first, first + count,
                batch.weights, batch.sums, active, padded(active), dims, 1024,
            )  # fmt: skip
