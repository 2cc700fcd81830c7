"""The one decoder that runs every family, on any device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.kv import row_bytes
from moeray.kernels.ops import PAGE_TOKENS, Ops
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.models.buffers import Buffers, Workspace
from moeray.workers.models.experts import Experts
from moeray.workers.models.layer import Layer
from moeray.workers.models.mtp import MtpLayer, Shared
from moeray.workers.models.pipelined import OneStep
from moeray.workers.models.step import Capacity, Span

OVERLAP_TOKENS = 64  # each half reads the weights for itself, which smaller steps do not repay


class Decoder:
    """A `Model`: everything but the routed experts.

    With `overlap`, which is for the CPU, a large step runs as two halves in turn: one attends while
    the other is at the experts. With `held`, it has only those layers, as a part of a `SplitModel`.
    """

    def __init__(
        self,
        weights: WeightLoader,
        experts: Experts,
        capacity: Capacity,
        overlap: bool = False,
        held: range | None = None,
    ) -> None:
        self.spec = spec = weights.checkpoint.spec
        self.capacity = capacity
        self.ops: Ops = weights.ops
        self.experts = experts
        self.overlap_from = OVERLAP_TOKENS if overlap else capacity.step_tokens + 1
        self.held = held = held or range(spec.layers)
        self._begins, self._ends = held.start == 0, held.stop == spec.layers
        predicts = spec.mtp and self._ends
        embeds = self._begins or predicts
        self._embedding, self._head = weights.vocabulary_matrices(embeds, self._ends)
        self._layers = [Layer(weights, index) for index in held if index < spec.main_layers]
        self._norm = weights.vector("output_norm") if self._ends else None
        self._workspace = Workspace(self.ops, spec, capacity)

        own, dims = len(held) * capacity.pages, spec.attention.cached_dims
        rows = own + predicts * capacity.step_spans, PAGE_TOKENS
        if capacity.kv_dtype == "bf16":
            pages = self.ops.zeros((*rows, dims), "bfloat16")
        else:
            pages = self.ops.zeros((*rows, row_bytes(dims, capacity.kv_dtype)), "uint8")
        self._cache = pages[:own].reshape(len(held), capacity.pages, *pages.shape[1:])

        self.mtp: MtpLayer | None = None
        if predicts:
            ends = self._embedding, self._norm, self._head
            shared = Shared(*ends, self._workspace, experts, self.stepping)
            cache = pages[own - capacity.pages :]
            self.mtp = MtpLayer(weights, capacity, cache, shared)

    def stepping(self, tokens: int) -> AbstractContextManager[None]:
        """Surrounds all work that calls the experts, until its results have been read."""
        return nullcontext()

    def forward(
        self, spans: Sequence[Span], residual: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        """A later part takes the `residual`, which an earlier one returns in place of logits."""
        tokens = sum(len(span.tokens) for span in spans)
        parts = self._workspace.load(spans, 2 if tokens >= self.overlap_from else 1)
        if residual is not None:
            self.ops.write(residual, self._workspace.residual(tokens))

        def work() -> None:
            experts = OneStep(self.experts) if len(parts) > 1 else self.experts
            # The first half stays ahead, so the second finds its keys in the cache.
            for _ in zip_longest(*(self.run_layers(part, experts) for part in parts)):
                pass

        lengths = [(len(span.tokens), span.stop) for span in spans]
        rows = [len(part.logits) for part in parts]
        self.ops.run((len(spans), tokens, *rows), lengths, work)
        if not self._ends:
            return self.ops.read(self._workspace.residual(tokens))
        logits = self.ops.read(self._workspace.logits(sum(rows)))
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        return logits

    def run_layers(self, b: Buffers, experts: Experts) -> Iterator[None]:
        """The forward pass. It pauses wherever the routed experts are at work."""
        ops, spec = self.ops, self.spec
        if self._begins:
            ops.embed(self._embedding, b.tokens, spec.embedding_scale, b.residual)
        for layer, cache in zip(self._layers, self._cache, strict=False):
            layer.extend_cache(ops, b, cache)
            layer.attend(ops, b, cache)
            yield from layer.feed_forward(ops, b, experts)

        if self._ends and len(b.logits):
            last = b.hidden[: len(b.logits)]
            ops.gather(b.residual, b.logit_rows, last)
            ops.rms_norm(last, self._norm, spec.norm_eps, last)
            ops.project(last, (self._head, b.logits))

    def read_page(self, page: int) -> dict[str, NDArray[Any]]:
        arrays = {"kv": self.ops.read(self._cache[:, page]).copy()}
        if self.mtp:
            arrays["state"] = self.mtp.states[None, None, page].copy()
        return arrays

    def write_page(self, page: int, arrays: dict[str, NDArray[Any]]) -> None:
        self.ops.write(arrays["kv"], self._cache[:, page])
        if self.mtp:
            self.mtp.states[page] = arrays["state"][0, 0]
