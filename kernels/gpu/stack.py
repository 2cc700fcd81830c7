"""Packed matrices on the device, and the choice of kernel and tiles for a product."""

from dataclasses import dataclass
from functools import cache
from math import gcd

import torch
import triton
from torch import Tensor

from moeray.kernels.activation import Activation
from moeray.kernels.gpu import products
from moeray.kernels.gpu.layout import Layout, layout_of
from moeray.kernels.matrix import Matrix, codebook

VECTOR_TOKENS = 4  # up to here, reading a matrix for each token beats the tensor cores
PROGRAMS = 200  # enough to keep a large card's memory busy


@dataclass(frozen=True)
class Stack:
    """One or more matrices of one shape and layout."""

    layout: Layout
    rows: int
    columns: int
    data: Tensor  # [matrices, bytes] uint8; the first axis may be strided
    biases: Tensor | None = None  # of routed experts: [experts, rows], by id and not by matrix

    @classmethod
    def upload(cls, matrix: Matrix, device: torch.device, parts: int = 1) -> "Stack":
        """`parts` cuts the rows into that many matrices, which must be whole panels."""
        layout = layout_of(matrix.format)
        data = torch.from_numpy(matrix.panels).to(device, copy=True).view(parts, -1)
        return cls(layout, matrix.rows // parts, matrix.columns, data)

    @property
    def codebook(self) -> Tensor | None:
        needed = self.layout.entries == "codebook"
        return _codebook(self.layout.name, self.data.device) if needed else None


@dataclass(frozen=True)
class LatentStacks:
    """A matrix for each head, as in `LatentMatrices`."""

    absorb: Stack
    value: Stack


@cache
def _codebook(format: str, device: torch.device) -> Tensor:
    return torch.from_numpy(codebook(format).view("int32")).to(device, copy=True)


@dataclass(frozen=True)
class Choices:
    """Which matrix each (token, lane) takes, for the vector kernel."""

    ids: Tensor  # [tokens, lanes] int32
    slots: Tensor  # [experts] int32: the matrix that holds each expert, or -1


@dataclass(frozen=True)
class Groups:
    """Which (token, lane) pairs each matrix takes, for the matrix kernel."""

    members: Tensor  # [matrices] int32: the expert that each matrix holds, or -1
    starts: Tensor  # [experts + 1], into `pairs`
    pairs: Tensor  # token * lanes + lane, ordered by expert
    each: int  # about how many pairs a matrix has


def multiply(stack: Stack, x: Tensor, out: Tensor, activation: Activation | None = None) -> None:
    """out[token, m] = matrix m @ x[token, m]. With `activation`, `out` holds the gates."""
    if len(x) <= VECTOR_TOKENS:
        multiply_vectors(stack, x, out, activation)
    else:
        multiply_matrices(stack, x, out, activation)


def multiply_vectors(
    stack: Stack,
    x: Tensor,
    out: Tensor,
    activation: Activation | None,
    choices: Choices | None = None,
) -> None:
    tokens, lanes = out.shape[:2]
    rows, chunks, warps = vector_tiles(stack, lanes)
    products.vector_product[tokens * triton.cdiv(stack.rows, rows), lanes](
        stack.data, stack.data.stride(0), stack.codebook,
        x, *x.stride()[:2], out, *out.stride()[:2], tokens,
        choices and choices.ids, choices and choices.slots, stack.biases,
        stack.layout, stack.rows, stack.columns, activation, rows, chunks,
        num_warps=warps,
    )  # fmt: skip


def vector_tiles(stack: Stack, lanes: int) -> tuple[int, int, int]:
    """Rows, 32-column chunks and warps of a program. A thread takes four rows of one chunk."""
    rows = 32
    while rows > 8 and stack.rows * lanes // rows < PROGRAMS:
        rows //= 2
    chunks = min(triton.next_power_of_2(stack.columns // 32), 1024 // rows)
    return rows, chunks, max(1, rows * chunks // 128)


def multiply_matrices(
    stack: Stack,
    x: Tensor,
    out: Tensor,
    activation: Activation | None,
    groups: Groups | None = None,
) -> None:
    tokens, lanes = out.shape[:2]
    each = tokens if groups is None else groups.each
    rows, tile_tokens, columns, warps = matrix_tiles(stack, each, x.dtype)
    matrices = lanes if groups is None else len(groups.members)
    products.matrix_product[
        triton.cdiv(each, tile_tokens), triton.cdiv(stack.rows, rows), matrices
    ](
        stack.data, stack.data.stride(0), stack.codebook,
        x, *x.stride()[:2], out, *out.stride()[:2], tokens,
        groups and groups.members, groups and groups.starts, groups and groups.pairs,
        stack.biases,
        stack.layout, stack.rows, stack.columns, activation, lanes,
        rows, tile_tokens, gcd(stack.columns, columns),
        num_warps=warps,
    )  # fmt: skip


def matrix_tiles(stack: Stack, tokens: int, operand: torch.dtype) -> tuple[int, int, int, int]:
    """Rows, tokens, columns and warps of a program. They fit in 99 KB of shared memory."""
    if stack.layout.wide:
        return 64, 32, 32, 4
    if tokens <= 64:
        return 64, 32, 128, 4
    return 128, 128, 128 // operand.itemsize, 8  # the operand waits there as it is, not yet rounded
