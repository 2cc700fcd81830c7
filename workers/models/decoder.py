"""The one decoder that runs every family, on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.kv import row_bytes
from moeray.kernels.ops import PAGE_TOKENS, Ops, Tensor, Weights
from moeray.workers.models.attention import Grouped, Latent, load_attention
from moeray.workers.models.buffers import Buffers, Workspace
from moeray.workers.models.spec import ModelSpec
from moeray.workers.models.step import Capacity, Span
from moeray.workers.models.weights import WeightLoader
from moeray.workers.transports.experts import Experts
from moeray.workers.transports.pipelined import OneStep

OVERLAP_TOKENS = 64  # each half reads the weights for itself, which smaller steps do not repay


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Grouped | Latent
    attention_output: Weights
    mlp_norm: Tensor
    mlp: tuple[Weights, Weights, Weights] | None  # the dense layer, or the shared experts
    router: Weights | None
    router_bias: Tensor

    @classmethod
    def load(cls, spec: ModelSpec, weights: WeightLoader) -> "Layer":
        return cls(
            attention_norm=weights.vector("attn_norm"),
            attention=load_attention(spec.attention, spec.rope, weights),
            attention_output=weights.matrix("attn_output"),
            mlp_norm=weights.vector("ffn_norm"),
            mlp=weights.mlp() if "ffn_down" in weights else None,
            router=weights.matrix("ffn_gate_inp") if "ffn_gate_inp" in weights else None,
            router_bias=weights.vector("exp_probs_b")
            if "exp_probs_b" in weights
            else weights.ops.zeros((spec.routing.experts,)),
        )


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
        self._embedding, self._head = weights.vocabulary_matrices(self._begins, self._ends)
        self._layers = [Layer.load(spec, weights.layer(index)) for index in held]
        self._norm = weights.vector("output_norm") if self._ends else None
        self._workspace = Workspace(self.ops, spec, capacity)
        rows, dims = (len(held), capacity.pages, PAGE_TOKENS), spec.attention.cached_dims
        if capacity.kv_dtype == "bf16":
            self._cache = self.ops.zeros((*rows, dims), "bfloat16")
        else:
            self._cache = self.ops.zeros((*rows, row_bytes(dims, capacity.kv_dtype)), "uint8")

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
            for _ in zip_longest(*(self.layers(part, experts) for part in parts)):
                pass

        lengths = [(len(span.tokens), span.start + len(span.tokens)) for span in spans]
        rows = [len(part.logits) for part in parts]
        self.ops.run((len(spans), tokens, *rows), lengths, work)
        if not self._ends:
            return self.ops.read(self._workspace.residual(tokens))
        logits = self.ops.read(self._workspace.logits(sum(rows)))
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        return logits

    def layers(self, b: Buffers, experts: Experts) -> Iterator[None]:
        """The forward pass. It pauses wherever the routed experts are at work."""
        ops, spec = self.ops, self.spec
        if self._begins:
            ops.embed(self._embedding, b.tokens, spec.embedding_scale, b.residual)
        for index, layer, cache in zip(self.held, self._layers, self._cache, strict=True):
            ops.rms_norm(b.residual, layer.attention_norm, spec.norm_eps, b.hidden)
            layer.attention(ops, b, cache)
            ops.project(b.attended, (layer.attention_output, b.update))
            ops.add(b.update, spec.residual_scale, b.residual)
            yield from self._feed_forward(index, layer, b, experts)

        if self._ends and len(b.logits):
            last = b.hidden[: len(b.logits)]
            ops.gather(b.residual, b.logit_rows, last)
            ops.rms_norm(last, self._norm, spec.norm_eps, last)
            ops.project(last, (self._head, b.logits))

    def _feed_forward(
        self, index: int, layer: Layer, b: Buffers, experts: Experts
    ) -> Iterator[None]:
        ops, spec = self.ops, self.spec

        def join() -> None:
            ops.add(b.update, spec.residual_scale, b.residual)

        if spec.defers(index - 1):
            yield
            experts.wait(b.update)
        hidden = b.late_hidden if spec.defers(index) else b.hidden
        ops.rms_norm(b.residual, layer.mlp_norm, spec.norm_eps, hidden)
        if spec.defers(index - 1):
            join()
        if layer.router is not None:
            ids, weights = b.expert_ids, b.expert_weights
            ops.project(hidden, (layer.router, b.expert_logits))
            ops.route(b.expert_logits, layer.router_bias, spec.routing, ids, weights)
            if spec.defers(index):
                ops.defer(weights, spec.routing.deferred, ids, b.late_ids)
            experts.submit(index, hidden, ids, weights)
        if layer.mlp is not None:
            ops.mlp(hidden, *layer.mlp, b.update)
            join()
        if layer.router is not None:
            yield
            experts.wait(b.update)
            if spec.defers(index):
                experts.submit(index, hidden, b.late_ids, weights)
            join()

    def read_page(self, page: int) -> dict[str, NDArray[Any]]:
        return {"kv": self.ops.read(self._cache[:, page]).copy()}

    def write_page(self, page: int, arrays: dict[str, NDArray[Any]]) -> None:
        self.ops.write(arrays["kv"], self._cache[:, page])
