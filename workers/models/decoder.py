"""The one decoder that runs every family, on any device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Ops, Tensor, Weights
from moeray.workers.models.buffers import Buffers, Workspace
from moeray.workers.models.experts import Experts, OneStep
from moeray.workers.models.layer import Layer
from moeray.workers.models.mtp import STORED_HIDDEN, MtpLayer, Shared
from moeray.workers.models.ngram_table import NgramLayer
from moeray.workers.models.pages import Pages
from moeray.workers.models.residual import each_stream, load_residual
from moeray.workers.models.shortlist import Logits, read_shortlists
from moeray.workers.models.slots import Slots
from moeray.workers.models.step import Capacity, Model, Page, Progress, Span
from moeray.workers.models.weights import WeightSource

OVERLAP_TOKENS = 64  # each half reads the weights for itself, which smaller steps do not repay


class Decoder(Model):
    """Everything but the routed experts.

    With `overlap`, which is for the CPU and `Pipelined` experts, a large step runs as two halves in
    turn: one attends while the other is at the experts. With `held`, it has only those layers, as a
    part of a `SplitModel`.
    """

    def __init__(
        self,
        weights: WeightSource,
        experts: Experts,
        capacity: Capacity,
        overlap: bool = False,
        held: range | None = None,
        counters: Callable[[], dict[str, float]] = dict,
        embedding: Weights | None = None,
    ) -> None:
        self.spec = spec = weights.spec
        self.capacity = capacity
        self.ops: Ops = weights.ops
        self.experts, self.counters = experts, counters
        self.overlap_from = OVERLAP_TOKENS if overlap else capacity.step_tokens + 1
        self.held = held = held or range(spec.layers)
        begins, ends = held.start == 0, held.stop == spec.layers
        drafts = spec.mtp and ends
        self._embedding = embedding or (weights.matrix("token_embd") if begins or drafts else None)
        if ends:
            tied = self._embedding if weights.tied_head else None
            self._last, self._head = (
                load_residual(weights, "output"),
                tied or weights.matrix("output"),
            )
        self._pages = Pages(self.ops, spec, capacity, held)
        self._slots = Slots(self.ops, spec, capacity.slots, held)
        state = {i: self._pages.arrays[i] | self._slots.arrays[i] for i in held}
        self._layers = {i: Layer(weights, i, state[i]) for i in held if i < spec.main_layers}
        self._ngrams = {
            t.layer: NgramLayer(weights, t, state[t.layer]) for t in spec.tables if t.layer in held
        }
        self.workspace = Workspace(self.ops, spec, capacity)
        self.mtp: MtpLayer | None = None
        if drafts:
            outer = self._embedding, self._last, self._head
            shared = Shared(*outer, self.workspace, experts, self.stepping)
            self.mtp = MtpLayer(weights, capacity, state[spec.main_layers], shared)

    def stepping(self, tokens: int) -> AbstractContextManager[None]:
        """Surrounds all work that calls the experts, until its results have been read."""
        return nullcontext()

    def as_run(self, spans: Sequence[Span]) -> Sequence[Span]:
        """The same tokens, in the spans that suit the device."""
        return spans

    def advance(self, progress: Progress, layers: int) -> Logits | None:
        ops, workspace, last = self.ops, self.workspace, max(self._layers) + 1
        run = range(progress.layer, min(progress.layer + layers, last))
        spans, tokens = progress.spans, sum(len(span.tokens) for span in progress.spans)
        self.prepare(spans, run)
        spans = self.as_run(spans)
        parts = workspace.resume(progress, spans, 2 if tokens >= self.overlap_from else 1)
        embedded, unread = self.embed_images(spans, run), self._unread(spans[0])

        def work() -> None:
            experts = OneStep(self.experts) if len(parts) > 1 else self.experts
            # The first half stays ahead, so the second finds its keys in the cache.
            halves = zip(parts, (unread, max(unread - tokens // 2, 0)), strict=False)
            for _ in zip_longest(
                *(self.run_layers(run, b, experts, embedded, n) for b, n in halves)
            ):
                pass

        lengths = [(len(span.tokens), span.stop) for span in spans]
        rows = [len(part.logits) for part in parts]
        ops.run((len(spans), tokens, run, embedded, unread, *rows), lengths, work)
        progress.layer = run.stop
        if run.stop < self.spec.main_layers:
            workspace.paused = progress
            if run.stop == last:  # the next part goes on with it
                workspace.vacate()
            ops.read(parts[0].tokens)  # so that a GPU's time counts as this turn's
            return None
        if ops.on_host or not progress.temperatures:
            return self.read_logits(sum(rows))

        def meanwhile() -> None:
            workspace.inputs.expect_after(spans)
            if progress.meanwhile:
                progress.meanwhile()

        logits = self._scaled_logits(sum(rows))
        return read_shortlists(ops, logits, progress.temperatures, meanwhile)

    def _unread(self, first: Span) -> int:
        """How many of a step's first tokens need only their cache entries from the last layer.

        The MTP layer reads every token's result, and a GPU plans attention once for all layers.
        """
        spares = self.ops.on_host and not self.spec.mtp and first.logits
        return len(first.tokens) - first.logits if spares else 0

    def prepare(self, spans: Sequence[Span], run: range) -> None:
        """The host's share of those layers."""
        for span in spans if run.start == self.held.start else ():
            if span.source is not None:
                self._slots.copy(span.source, span.slot)
        for layer, ngrams in self._ngrams.items():
            if layer in run:
                rows = ngrams.look_up(spans)
                self.ops.write(rows, self.workspace.ngrams(len(rows))[:, ngrams.columns])

    def embed_images(self, spans: Sequence[Span], run: range) -> bool:
        """If a loaded step begins with images, embed all of it. Returns whether it did."""
        if run.start or not any(span.embeddings for span in spans):
            return False
        residual = self.workspace.residual(sum(len(span.tokens) for span in spans))
        self.workspace.embed(self._embedding, spans, each_stream(self.spec, residual))
        return True

    def read_logits(self, rows: int) -> NDArray[np.float32]:
        return self.ops.read(self._scaled_logits(rows))

    def _scaled_logits(self, rows: int) -> Tensor:
        """In place, so once for each step."""
        logits = self.workspace.logits(rows)
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        return logits

    def run_layers(
        self, run: range, b: Buffers, experts: Experts, embedded: bool, unread: int = 0
    ) -> Iterator[None]:
        """Those layers of the forward pass. It yields wherever the routed experts are at work."""
        ops, spec = self.ops, self.spec
        for stream in each_stream(spec, b.residual) if run.start == 0 and not embedded else ():
            ops.embed(self._embedding, b.tokens, spec.embedding_scale, stream)
        for index in run:
            if index in self._ngrams:
                self._ngrams[index].add(ops, b)
            is_last = index == spec.main_layers - 1
            yield from self._layers[index].run(ops, b, experts, unread * is_last)

        if run.stop == spec.main_layers and (rows := len(b.logits)):
            ops.gather(b.residual, b.logit_rows, b.normed[:rows])
            self._last.read(ops, b, b.normed[:rows], b.hidden[:rows])
            ops.project(b.hidden[:rows], (self._head, b.logits))

    def read_page(self, page: int) -> Page:
        arrays = self._pages.read(page)
        if self.mtp:
            arrays[STORED_HIDDEN] = self.mtp.last_hidden[None, None, page].copy()
        return arrays

    def write_page(self, page: int, arrays: Page) -> None:
        self._pages.write(page, arrays)
        if self.mtp:
            self.mtp.last_hidden[page] = arrays[STORED_HIDDEN][0, 0]

    def read_snapshot(self, slot: int) -> NDArray[np.float32]:
        return self._slots.read(slot)

    def write_snapshot(self, slot: int, values: NDArray[np.float32]) -> None:
        self._slots.write(slot, values)
