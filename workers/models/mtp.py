"""Multi-token prediction: from a token and the hidden state before it, the token after it.

The layer's row for a token lies at that token's position, so a page depends on no later token.
The next page's first row needs the hidden state that ends this one, which each page therefore
keeps. A sequence's first token has no state before it, and its row is never attended to.
A layer with only a sliding window keeps its rows in the slots that the model's spans use.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS, Batch, Tensor, Weights, pages_for
from moeray.workers.models.buffers import Buffers, Workspace
from moeray.workers.models.experts import Experts
from moeray.workers.models.inputs import page_table
from moeray.workers.models.layer import Layer
from moeray.workers.models.pages import paged_bytes
from moeray.workers.models.residual import (
    Normed,
    Residual,
    each_stream,
    load_residual,
    residual_tensors,
)
from moeray.workers.models.shortlist import Floats, Logits, read_shortlists
from moeray.workers.models.step import Capacity, Span
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import ModelSpec, Streams, Weight

STORED_HIDDEN = "state"  # the name that stored blocks have for `last_hidden`
HALVES = "nextn.e_proj", "nextn.h_proj"  # which some files have in place of `eh_proj`


@dataclass(frozen=True)
class Shared:
    """What the layer uses of the decoder that it ends."""

    embedding: Weights
    last: Residual  # how its head reads the residual
    head: Weights
    workspace: Workspace
    experts: Experts
    stepping: Callable[[int], AbstractContextManager[None]]


class MtpLayer:
    """Each paged array of its `state` ends in a spare page for each span of a step."""

    def __init__(
        self, weights: WeightSource, capacity: Capacity, state: Mapping[str, Tensor], shared: Shared
    ) -> None:
        self._spec = spec = weights.spec
        self._ops = ops = weights.ops
        self._pages = [state[name] for name in spec.mixers[-1].paged_arrays()]
        self.uses_slots = bool(spec.mixers[-1].sequence_arrays())
        self.step_tokens = capacity.step_tokens
        self._spares_from, self._shared = capacity.pages, shared
        self._layer = Layer(weights, spec.main_layers, state)
        own = weights.layer(spec.main_layers)
        self._joins = [own.matrix(name) for name in ("nextn.eh_proj", *HALVES) if name in own]
        self._token_norm = own.vector("nextn.enorm")
        self._hidden_norms = own.constant(own.floats("nextn.hnorm").reshape(-1, spec.hidden))
        self._last = load_residual(own, "nextn", spec.main_layers)
        self._first_pages, self._zeros, self._lasts = ops.zeros((3, capacity.step_spans), "int32")
        self._page_table = ops.zeros((capacity.step_spans, capacity.sequence_pages), "int32")
        # On the host: the model's hidden state at the last position that each page holds.
        self.last_hidden = np.zeros((capacity.pages, spec.mtp_dims), np.float32)

    def hidden_before(self, position: int, pages: Sequence[int]) -> Floats:
        """`position` is the first that `pages` do not hold."""
        if position == 0:
            return np.zeros(self._spec.mtp_dims, np.float32)
        return self.last_hidden[pages[(position - 1) // PAGE_TOKENS]]

    def follow(self, spans: Sequence[Span], rows: Sequence[int]) -> None:
        """Cache what the model's last step computed for `spans`, which began at `rows` of it.

        Keys and values come straight from the layer's input, so it neither attends nor routes.
        """
        ops, workspace = self._ops, self._shared.workspace
        tokens = max(row + len(span.tokens) for span, row in zip(spans, rows, strict=True))
        final = workspace.residual(tokens)
        if isinstance(last := self._shared.last, Normed):  # streams are passed on as they are
            last.normalize(ops, final, final := workspace.hidden(tokens))
        hidden, before = ops.read(final), []
        for span, row in zip(spans, rows, strict=True):
            own = hidden[row : row + len(span.tokens)]
            before += [self.hidden_before(span.start, span.pages)[None].copy(), own[:-1]]
            for place in range(span.start // PAGE_TOKENS, pages_for(span.stop)):
                end = min((place + 1) * PAGE_TOKENS, span.stop)
                self.last_hidden[span.pages[place]] = own[end - 1 - span.start]

        b = self._load([replace(span, logits=0) for span in spans])
        ops.write(np.concatenate(before), b.residual)
        if embedded := any(span.embeddings for span in spans):
            workspace.embed(self._shared.embedding, spans, [b.update])

        def work() -> None:
            self._enter(b, embedded)
            self._layer.extend_cache(ops, b, queries=False)

        lengths = [(len(span.tokens), span.stop) for span in spans]
        ops.run(("follow", len(b.tokens), embedded), lengths, work)

    def guess(
        self, spans: Sequence[Span], hidden: Floats, shortlists: bool = False
    ) -> tuple[Logits, Floats]:
        """Takes one token of each sequence, never its first, and the hidden state before it.

        Returns the logits of the token after it, valid until the next step, and the state that
        goes with that token in a further guess. With `shortlists`, a device may give those.
        """
        ops, shared, count = self._ops, self._shared, len(spans)
        with shared.stepping(count):
            b = self._load(spans)
            ops.write(hidden, b.residual)
            seen = self._without_first_rows(spans, b.batch) if self._pages else b.batch

            def work() -> None:
                self._enter(b)
                self._layer.extend_cache(ops, b)
                for pages in self._pages:
                    pool, spares = pages[: self._spares_from], pages[self._spares_from :]
                    ops.copy_pages(pool, self._first_pages[:count], spares[:count])
                mixer, first_rows = self._layer.mixer, replace(seen, positions=self._zeros[:count])
                mixer.store(ops, replace(b, batch=first_rows).of(mixer.spec))
                self._layer.mix(ops, replace(b, batch=seen))
                for _ in self._layer.feed_forward(ops, b, shared.experts):
                    pass
                self._last.read(ops, b, b.residual, b.hidden)
                ops.project(b.hidden, (shared.head, b.logits))

            ops.run(("guess", count), [(1, span.start) for span in spans], work)
            after = b.residual if self._spec.mtp_streams else b.hidden
            if ops.on_host or not shortlists:
                return ops.read(b.logits), ops.read(after).copy()
            return read_shortlists(ops, b.logits, [1] * count), ops.read(after).copy()

    def _load(self, spans: Sequence[Span]) -> Buffers:
        [b] = self._shared.workspace.load(spans)
        return replace(b, residual=b.residual[:, : self._spec.mtp_dims])

    def _enter(self, b: Buffers, embedded: bool = False) -> None:
        """From `tokens`, and the states before them in `residual`, to the layer's input."""
        ops, spec = self._ops, self._spec
        if not embedded:
            ops.embed(self._shared.embedding, b.tokens, spec.embedding_scale, b.update)
        # DeepSeek-V3's report writes the state first, but the published matrices take it second.
        token, hidden = b.joined[:, : spec.hidden], b.joined[:, spec.hidden :]
        ops.rms_norm(b.update, self._token_norm, spec.norm_eps, token)
        if halved := len(self._joins) > 1:
            ops.project(token, (self._joins[0], b.update))
        for stream, norm in zip(each_stream(spec, b.residual), cycle(self._hidden_norms)):
            ops.rms_norm(stream, norm, spec.norm_eps, hidden)
            ops.project(hidden if halved else b.joined, (self._joins[-1], stream))
            if halved:
                ops.add(b.update, 1, stream)

    def _without_first_rows(self, spans: Sequence[Span], batch: Batch) -> Batch:
        """No kernel can skip a row, but the order of rows is nothing to a single query.

        So each sequence gets a spare page for a copy of its first, in which its newest row will
        replace the unwanted one, and ends a row early.
        """
        ops, count, pages = self._ops, len(spans), page_table(spans)
        ops.write(pages[:, 0], self._first_pages[:count])
        pages[:, 0] = self._spares_from + np.arange(count)
        ops.write(pages, self._page_table[:count, : pages.shape[1]])
        ops.write(np.array([span.start - 1 for span in spans], np.int32), self._lasts[:count])
        return Batch(self._lasts[:count], batch.owners, self._page_table)


def mtp_tensors(spec: ModelSpec, found: Container[str]) -> dict[str, Weight]:
    """Besides those of any layer."""
    joins = {"nextn.eh_proj": Weight(spec.hidden, 2 * spec.hidden, "q8")}
    if HALVES[0] in found:
        joins = dict.fromkeys(HALVES, Weight(spec.hidden, spec.hidden, "q8"))
    normed = spec.stream_dims if isinstance(spec.streams, Streams) else spec.hidden
    norms = {"nextn.enorm": Weight(1, spec.hidden), "nextn.hnorm": Weight(1, normed)}
    return joins | norms | residual_tensors(spec, "nextn", spec.main_layers)


def mtp_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    """An `MtpLayer`'s spare pages and page table."""
    spare = paged_bytes(spec.mixers[-1:], capacity.kv_dtype)
    return spec.mtp * capacity.step_spans * (spare + 4 * capacity.sequence_pages)
