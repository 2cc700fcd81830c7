"""The decoder on one or more GPUs, with its experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.limits import EXPAND_TOKENS, GRAPH_TOKENS
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.stack import Stack
from moeray.kernels.matrix import allocate
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.gpu.long_step import LongStep
from moeray.workers.gpu.pinned import Pinned, select
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.shortlist import Logits
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Capacity, Progress, Span
from moeray.workers.planning.plan import CardPlan, kept_buffers

WARM_UP_TOKENS = (1, 2, 8, 32, 128, EXPAND_TOKENS)  # each takes other kernels
STREAMED_TOKENS = (1, 128)  # the same, for one expert


class GpuDecoder(Decoder):
    """One card's layers."""

    ops: CudaOps
    experts: HybridExperts

    def __init__(
        self, weights: WeightLoader, experts: HybridExperts, capacity: Capacity, card: CardPlan
    ) -> None:
        self._device = experts.streamer.ops.device
        self._pinned: list[Pinned] = []
        embedding = None
        if card.host_embedding_bytes:  # a step reads too few of its rows for the bus to matter
            table = weights.packed("token_embd")
            data = self._pin(table.panels.ravel())[None]
            embedding = Stack(layout_of(table.format), table.rows, table.columns, data)
        super().__init__(weights, experts, capacity, held=card.layers, embedding=embedding)
        self._long: LongStep | None = None  # that is under way
        self._kept = {}
        for name in kept_buffers(self.spec) if capacity.long_step_tokens else ():
            row = self.workspace.lasting[name][0]
            size = capacity.long_step_tokens * row.nbytes
            memory = (
                self._pin(allocate(size))
                if card.keeps_on_host
                else self.ops.zeros((size,), "uint8")
            )
            self._kept[name] = memory.view(row.dtype).view(-1, len(row))
        experts.streamer.evict = self._evict

    def advance(self, progress: Progress, layers: int) -> Logits | None:
        tokens = sum(len(span.tokens) for span in progress.spans)
        with self.stepping(tokens, begins=progress.layer == self.held.start):
            if self.capacity.step_tokens < tokens <= self.capacity.long_step_tokens:
                return self._advance_long(progress, layers)
            return super().advance(progress, layers)

    def as_run(self, spans: Sequence[Span]) -> Sequence[Span]:
        small = sum(len(span.tokens) for span in spans) <= GRAPH_TOKENS
        if small and all(span.logits == len(span.tokens) for span in spans):
            return [single for span in spans for single in _singly(span)]
        return spans

    def select(self) -> None:
        select(self._device)

    @contextmanager
    def stepping(self, tokens: int, begins: bool = True) -> Iterator[None]:
        self.select()
        experts = self.experts
        if experts.residents and begins:
            experts.hot.before_step(tokens)
        with experts.mailbox.polled() if experts.mailbox else nullcontext():
            yield

    def _advance_long(self, progress: Progress, layers: int) -> NDArray[np.float32] | None:
        if not (self._long and self._long.progress is progress):
            self._long = LongStep(self, self.experts, self._kept, progress)
        step, self._long = self._long, None  # a failed one cannot go on
        logits = step.advance(layers)
        self._long = None if step.ended else step
        return logits

    def _evict(self) -> None:
        step, self._long = self._long, None
        if step:
            self.select()
            step.evict()

    def _pin(self, memory: NDArray[np.uint8]) -> torch.Tensor:
        self._pinned.append(Pinned(memory, self._device))
        return self._pinned[-1].bytes


class GpuModel(SplitModel):
    """The layers that no card has room for come first, `on_cpu`."""

    def __init__(
        self,
        on_cpu: Decoder | None,
        cards: Sequence[GpuDecoder],
        host_counters: Callable[[], dict[str, float]] = dict,
    ) -> None:
        super().__init__([on_cpu, *cards] if on_cpu else cards)
        self.cards, self._host_counters = cards, host_counters
        self.stream_from = self.capacity.longest_step + 1

    def rehearse(self) -> None:
        """Steps without the host's experts, so that a faulty kernel shows while those load."""
        mailboxes = [card.experts.mailbox for card in self.cards]
        for card in self.cards:
            card.experts.mailbox = None
        for span in self._trial_spans(fewest=GRAPH_TOKENS + 1):
            self.advance(Progress([span], self.cards[0].held.start), self.spec.layers)
            self.forget()
        for card, mailbox in zip(self.cards, mailboxes, strict=True):
            card.experts.mailbox = mailbox

    def warm_up(self) -> None:
        """Compile the kernels now, and not during the first request. It dirties the first pages."""
        for span in self._trial_spans():
            self.advance(Progress([span], temperatures=[1]), self.spec.layers)
            if mtp := self.mtp:
                mtp.follow([span], [0])
                mtp.guess([Span([0], 1, [0])], mtp.last_hidden[:1])
            self.forget()
        layers = [layer for card in self.cards for layer in card.experts.layers.values()]
        for card, layer in product(self.cards, {repr(e.packed): e for e in layers}.values()):
            if card.experts.streamer.ring:
                for tokens in STREAMED_TOKENS:
                    card.experts.streamer.rehearse(layer, tokens)

    def forget(self) -> None:
        """One token over and over must not make its experts hot."""
        for card in self.cards:
            card.experts.hot.forget()

    def counters(self) -> dict[str, float]:
        experts = [card.experts for card in self.cards]
        return self._host_counters() | {
            "gpu_expert_choices": sum(e.hot.choices for e in experts),
            "gpu_expert_hits": sum(e.hot.hits for e in experts),
            "gpu_expert_swaps": sum(e.hot.swaps for e in experts),
            "gpu_streamed_bytes": sum(e.streamer.streamed_bytes for e in experts),
            "gpu_stream_from": self.stream_from,
            "gpu_graphs": sum(len(card.ops.graphs) for card in self.cards),
        }

    def _trial_spans(self, fewest: int = 1) -> list[Span]:
        limit = min(self.capacity.context, self.capacity.step_tokens)
        return [
            Span([0] * n, 0, range(pages_for(n))) for n in WARM_UP_TOKENS if fewest <= n <= limit
        ]


def _singly(span: Span) -> Iterator[Span]:
    """A layer stores all its rows before it attends, so a draft can replay a decode graph."""
    for position, token in enumerate(span.tokens, span.start):
        pages = span.pages[: position // PAGE_TOKENS + 1]
        snapshots = [each for each in span.snapshots if each[0] == position + 1]
        yield replace(
            span, tokens=[token], start=position, pages=pages, logits=1, snapshots=snapshots
        )
