"""Choosing between FlashInfer's attention and our own."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from moeray.kernels.gpu.backend import AttentionKind, Backend, HeadShape, choose_backend
from moeray.kernels.gpu.limits import ATTENTION_BYTES, OLDEST_ARCHITECTURE
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.gpu.toolchain import failure
from moeray.kernels.kv import KvDtype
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
        self._settled: dict[AttentionKind, Backend] = {}
        self._expected: dict[AttentionKind, Backend] = {}
        self._architecture = OLDEST_ARCHITECTURE
        if device.type == "cuda":
            self._architecture = torch.cuda.get_device_capability(device)
        self.workspace = torch.zeros(ATTENTION_BYTES, dtype=torch.uint8, device=device)

    @property
    def kernels(self) -> str:
        return " and ".join(sorted({backend.kernels for backend in self._settled.values()}))

    def backend(self, kind: AttentionKind, kv_dtype: KvDtype) -> Backend:
        """What runs it, or before the first step, what should."""
        if not self._flashinfer:
            return Backend("triton", "FlashInfer is turned off.")
        if kind not in self._expected:
            self._expected[kind] = choose_backend(kind, kv_dtype, self._architecture)
        return self._settled.get(kind, self._expected[kind])

    def planned(
        self,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        lengths: Sequence[tuple[int, int]],
        replayed: bool,
    ) -> Attention:
        shape = HeadShape(heads.count, heads.value_dims, heads.rope_dims)
        backend = self.backend(shape, "bf16" if cache.dtype == torch.bfloat16 else "q8")
        attention: Attention | None = None
        if backend.kernels == "flashinfer":
            try:
                from moeray.kernels.gpu.flashinfer_attention import Grouped, Latent

                kind = Latent if heads.latent else Grouped
                attention = kind(heads, batch, self.workspace, replayed)
                attention.plan(lengths)
            except Exception as error:  # it compiles in its first plan
                if shape in self._settled:
                    raise
                attention, backend = None, Backend.despite(failure(error))
        if backend.fallback and shape not in self._settled:
            logger.warning("%s", backend)
        self._settled[shape] = backend
        return attention or OwnAttention(heads, batch, self.workspace)
