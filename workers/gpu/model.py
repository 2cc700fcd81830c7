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
from moeray.workers.models.step import Progress, Span

WARM_UP_TOKENS = (1, 2, 8, 32, 128, EXPAND_TOKENS)  # each takes other kernels


class GpuDecoder(Decoder):
    """One card's layers."""

    ops: CudaOps
    experts: HybridExperts

    def advance(self, progress: Progress, layers: int) -> NDArray[np.float32] | None:
        tokens = sum(len(span.tokens) for span in progress.spans)
        with self.stepping(tokens, begins=progress.layer == self.held.start):
            return super().advance(progress, layers)

    def as_run(self, spans: Sequence[Span]) -> Sequence[Span]:
        small = sum(len(span.tokens) for span in spans) <= GRAPH_TOKENS
        if small and all(span.logits == len(span.tokens) for span in spans):
            return [single for span in spans for single in _singly(span)]
        return spans

    @contextmanager
    def stepping(self, tokens: int, begins: bool = True) -> Iterator[None]:
        select(self.ops.device)  # it is a setting of each thread
        experts = self.experts
        if experts.residents and begins:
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

    def rehearse(self) -> None:
        """Steps without the host's experts, so that a faulty kernel shows while those load."""
        relays = [part.experts.relay for part in self.parts]
        for part in self.parts:
            part.experts.relay = Absent()
        for span in self._trial_spans(fewest=GRAPH_TOKENS + 1):
            self.forward([span])
            self._forget()
        for part, relay in zip(self.parts, relays, strict=True):
            part.experts.relay = relay

    def warm_up(self) -> None:
        """Compile the kernels now, and not during the first request. It dirties the first pages."""
        for span in self._trial_spans():
            self.forward([span])
            if layer := self.mtp:
                layer.follow([span], [0])
                layer.guess([Span([0], 1, [0])], layer.last_hidden[:1])
            self._forget()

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

    def _trial_spans(self, fewest: int = 1) -> list[Span]:
        limit = min(self.capacity.context, self.capacity.step_tokens)
        return [
            Span([0] * n, 0, range(pages_for(n))) for n in WARM_UP_TOKENS if fewest <= n <= limit
        ]

    def _forget(self) -> None:
        """One token over and over must not make its experts hot."""
        for part in self.parts:
            part.experts.hot.forget()


class Absent:
    """An `Experts` whose sums are zero."""

    def submit(self, *_: object) -> None:
        pass

    def wait(self, out: torch.Tensor) -> None:
        out.zero_()


def _singly(span: Span) -> Iterator[Span]:
    """A layer stores all its rows before it attends, so a draft can replay a decode graph."""
    for position, token in enumerate(span.tokens, span.start):
        pages = span.pages[: position // PAGE_TOKENS + 1]
        snapshots = [each for each in span.snapshots if each[0] == position + 1]
        yield Span([token], position, pages, slot=span.slot, snapshots=snapshots)


def select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
