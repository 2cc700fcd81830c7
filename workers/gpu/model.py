"""The decoder on one or more GPUs, with its experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from moeray.kernels.gpu.limits import EXPAND_TOKENS, GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Span

WARM_UP_TOKENS = (1, 2, 8, 32, 128, EXPAND_TOKENS)  # each takes other kernels


class GpuDecoder(Decoder):
    """One card's layers."""

    ops: CudaOps
    experts: HybridExperts

    def forward(
        self, spans: Sequence[Span], residual: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        with self.stepping(sum(len(span.tokens) for span in spans)):
            return super().forward(spans, residual)

    def as_run(self, spans: Sequence[Span]) -> Sequence[Span]:
        small = sum(len(span.tokens) for span in spans) <= GRAPH_TOKENS
        if small and all(span.logits == len(span.tokens) for span in spans):
            return [single for span in spans for single in _singly(span)]
        return spans

    @contextmanager
    def stepping(self, tokens: int) -> Iterator[None]:
        select(self.ops.device)  # it is a setting of each thread
        experts = self.experts
        if experts.residents:
            experts.hot.before_step(tokens)
        mailbox = experts.mailbox if tokens <= GRAPH_TOKENS else None
        with mailbox.polled() if mailbox else nullcontext():
            yield


class GpuModel(SplitModel):
    parts: Sequence[GpuDecoder]

    def __init__(
        self, parts: Sequence[GpuDecoder], host_counters: Callable[[], dict[str, float]] = dict
    ) -> None:
        super().__init__(parts)
        self._host_counters = host_counters

    def warm_up(self) -> None:
        """Compile the kernels now, and not during the first request. It dirties the first pages."""
        limit = min(self.capacity.context, self.capacity.step_tokens)
        for tokens in (tokens for tokens in WARM_UP_TOKENS if tokens <= limit):
            span = Span([0] * tokens, 0, range(pages_for(tokens)))
            self.forward([span])
            if layer := self.mtp:
                layer.follow([span], [0])
                layer.guess([Span([0], 1, [0])], layer.last_hidden[:1])
            for part in self.parts:  # one token over and over must not make its experts hot
                part.experts.hot.forget()

    def counters(self) -> dict[str, float]:
        experts = [part.experts for part in self.parts]
        return self._host_counters() | {
            "gpu_expert_choices": sum(e.hot.choices for e in experts),
            "gpu_expert_hits": sum(e.hot.hits for e in experts),
            "gpu_expert_swaps": sum(e.hot.swaps for e in experts),
            "gpu_streamed_bytes": sum(e.streamed_bytes for e in experts),
            "gpu_stream_from": min(e.stream_from for e in experts),
            "gpu_graphs": sum(len(part.ops.graphs) for part in self.parts),
        }


def _singly(span: Span) -> Iterator[Span]:
    """A layer stores all its rows before it attends, so a draft can replay a decode graph."""
    for position, token in enumerate(span.tokens, span.start):
        pages = span.pages[: position // PAGE_TOKENS + 1]
        snapshots = [each for each in span.snapshots if each[0] == position + 1]
        yield Span([token], position, pages, slot=span.slot, snapshots=snapshots)


def select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
