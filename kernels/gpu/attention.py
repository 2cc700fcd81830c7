"""Choosing between FlashInfer's attention and our own."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from moeray.kernels.gpu.limits import ATTENTION_BYTES
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.ops import Batch

logger = logging.getLogger(__name__)


class Attention(Protocol):
    """Causal attention for the layers with one shape of heads, in a step or every replay of it."""

    def plan(self, lengths: Sequence[tuple[int, int]]) -> None:
        """Take each sequence's new and total tokens. The page table must be written by now."""

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        """`queries` and `out` are contiguous bfloat16, [tokens, heads, dims]."""


class AttentionMaker:
    """The first step settles which kernels each shape of heads uses."""

    def __init__(self, device: torch.device, flashinfer: bool) -> None:
        self._flashinfer = flashinfer
        self._settled: dict[Heads, str] = {}
        self.workspace = torch.zeros(ATTENTION_BYTES, dtype=torch.uint8, device=device)

    @property
    def kernels(self) -> str:
        return " and ".join(sorted(set(self._settled.values())))

    def planned(
        self,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        lengths: Sequence[tuple[int, int]],
        replayed: bool,
    ) -> Attention:
        if not self._flashinfer or heads.rope_dims == 0:  # the plan has no schedule for such MLA
            self._settled[heads] = "triton"
        if self._settled.get(heads) == "triton":
            return OwnAttention(heads, batch, self.workspace)
        try:
            if cache.dtype != torch.bfloat16:
                raise ValueError("it cannot read a KV cache of --kv-dtype q8")
            from moeray.kernels.gpu.flashinfer_attention import Grouped, Latent

            kind = Latent if heads.latent else Grouped
            attention = kind(heads, batch, self.workspace, replayed)
            attention.plan(lengths)
        except Exception as error:  # it is absent, refuses the shape, or cannot compile
            if heads in self._settled:
                raise
            logger.warning(
                "Attention uses slower Triton kernels, because FlashInfer cannot serve: %s",
                str(error).partition("\n")[0],
            )
            self._settled[heads] = "triton"
            return OwnAttention(heads, batch, self.workspace)
        self._settled[heads] = "flashinfer"
        return attention
