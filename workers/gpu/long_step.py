"""A prompt that goes through one layer at a time, so that each expert crosses the bus once.

Its chunks take turns in the card's buffers. Each runs as far as the routed experts, and leaves its
tokens with them. Once all have, the experts compute, and every chunk goes on to the next layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.gpu.experts import Routed
from moeray.kernels.gpu.limits import EXPAND_TOKENS
from moeray.workers.gpu.hybrid import HybridExperts
from moeray.workers.models.buffers import carried_buffers
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Progress, Span


def chunks_of(span: Span, most: int) -> Iterator[Span]:
    """Of about equal lengths."""
    count, unscored = -(-len(span.tokens) // most), span.stop - span.logits
    cuts = (span.start + len(span.tokens) * at // count for at in range(count + 1))
    for start, stop in pairwise(cuts):
        yield replace(
            span,
            tokens=span.tokens[start - span.start : stop - span.start],
            start=start,
            logits=max(0, stop - max(start, unscored)),
            source=span.source if start == span.start else None,
            snapshots=[each for each in span.snapshots if start < each[0] <= stop],
        )


class Reached(Enum):
    """Where a chunk's turn has ended."""

    EXPERTS = auto()
    DENSE_LAYERS_END = auto()
    END = auto()


@dataclass
class Collector:
    """The `Experts` that one chunk sees."""

    rows: Routed
    in_place: float | None  # if the sums are added straight to the residual, by this factor
    layer: int = -1  # that it last submitted

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.layer = layer
        self.rows.take(hidden, ids, weights * (self.in_place or 1))

    def wait(self, out: Tensor) -> None:
        if self.in_place:
            out.zero_()
        else:
            out.copy_(self.rows.sums)


class LongStep:
    """One card's layers of it. `kept` has rows for what a chunk needs from turn to turn."""

    def __init__(
        self,
        decoder: Decoder,
        experts: HybridExperts,
        kept: Mapping[str, Tensor],
        progress: Progress,
    ) -> None:
        self.progress, self._decoder, self._experts = progress, decoder, experts
        if progress.layer and not progress.carried:
            raise RuntimeError("A paused step was lost while it left the card.")
        [span], spec = progress.spans, decoder.spec
        tokens = len(span.tokens)
        rows = experts.streamer.claim(tokens)
        self._batch, self._spare = rows[:tokens], rows.sums[tokens:]
        self._in_place = None if "residual" in kept else spec.residual_scale
        self._kept = {"residual": self._batch.sums} | {n: x[:tokens] for n, x in kept.items()}
        for name, values in progress.carried.items():
            decoder.ops.write(values, self._kept[name])
        progress.carried = {}
        self._last = self._stop = min(decoder.held.stop, spec.main_layers)
        self.ended = False
        self._logits: list[NDArray[np.float32]] = []
        self._chunks = []
        for chunk in chunks_of(span, decoder.capacity.step_tokens):
            own = slice(chunk.start - span.start, chunk.stop - span.start)
            self._collector = Collector(self._batch[own], self._in_place)
            self._chunks.append((chunk, own, self._layers(chunk, self._collector, progress.layer)))

    def advance(self, layers: int) -> NDArray[np.float32] | None:
        """As `Model.advance`. Where it pauses, a layer's routed sums have yet to be added."""
        progress, stop = self.progress, self.progress.layer + layers
        while progress.layer < stop or progress.layer == self._last:
            reached = self._take_turns()
            if reached is Reached.END:
                return self._leave()
            if reached is Reached.EXPERTS:
                self._compute(self._collector.layer)
                progress.layer = self._collector.layer + 1
            else:
                progress.layer += 1
        return None

    def evict(self) -> None:
        """End the layer at which it has paused, and move to the host, for another to begin."""
        self._stop = self.progress.layer
        self._take_turns()
        self._leave()

    def _compute(self, layer: int) -> None:
        experts, sums = self._experts, self._batch.sums
        call = experts.start(layer, self._batch, self._spare)
        experts.finish(call, sums if self._in_place else sums.zero_())
        if experts.mailbox:  # the last turns must not run on a void sum
            experts.mailbox.check()

    def _leave(self) -> NDArray[np.float32] | None:
        self.ended = True
        if self._logits:
            return np.concatenate(self._logits)
        read = self._decoder.ops.read
        names = carried_buffers(self._decoder.spec)
        self.progress.carried = {name: read(self._kept[name]).copy() for name in names}
        return None

    def _take_turns(self) -> Reached:
        decoder = self._decoder
        for chunk, own, layers in self._chunks:
            [self._buffers] = decoder.workspace.load([chunk])
            tokens = len(chunk.tokens)
            pairs = [(decoder.workspace.lasting[n][:tokens], x[own]) for n, x in self._kept.items()]
            for buffer, kept in pairs:
                buffer.copy_(kept, non_blocking=True)
            decoder.ops.run(None, [(tokens, chunk.stop)], partial(self._turn, layers))
            if tokens < EXPAND_TOKENS:  # the next chunk's MLA plan may reuse this one's memory
                self._experts.streamer.ops.wait()
            if self._reached is Reached.END and self._stop == decoder.spec.main_layers:
                self._conclude(chunk)
            else:
                for buffer, kept in pairs:
                    kept.copy_(buffer, non_blocking=True)
        return self._reached

    def _turn(self, layers: Iterator[Reached]) -> None:
        self._reached = next(layers, Reached.END)

    def _layers(self, chunk: Span, experts: Collector, layer: int) -> Iterator[Reached]:
        decoder, buffers = self._decoder, self._buffers
        while layer < self._stop:
            run = range(layer, layer := layer + 1)
            decoder.prepare([chunk], run)
            embedded = decoder.embed_images([chunk], run)
            for _ in decoder.run_layers(run, buffers, experts, embedded):
                yield Reached.EXPERTS
            if layer <= decoder.spec.dense_layers:
                yield Reached.DENSE_LAYERS_END

    def _conclude(self, chunk: Span) -> None:
        if chunk.logits:
            self._logits.append(self._decoder.read_logits(chunk.logits).copy())
        if self._decoder.mtp:
            self._decoder.mtp.follow([chunk], [0])
