"""One layer's weights, and its share of a step."""

from collections.abc import Iterator

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.models.attention import load_attention
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.experts import Experts


class Layer:
    def __init__(self, weights: WeightLoader, index: int) -> None:
        self._spec = spec = weights.checkpoint.spec
        self._index, weights = index, weights.layer(index)
        self._attention_norm = weights.vector("attn_norm")
        self._attention = load_attention(spec.attention, spec.rope, weights)
        self._attention_output = weights.matrix("attn_output")
        self._mlp_norm = weights.vector("ffn_norm")
        self._mlp = weights.mlp() if "ffn_down" in weights else None  # dense, or shared experts
        self._router = weights.matrix("ffn_gate_inp") if "ffn_gate_inp" in weights else None
        self._router_bias = (
            weights.vector("exp_probs_b")
            if "exp_probs_b" in weights
            else weights.ops.zeros((spec.routing.experts,))
        )

    def extend_cache(self, ops: Ops, b: Buffers, cache: Tensor, queries: bool = True) -> None:
        """Without `queries`, the step cannot go on to `attend`."""
        ops.rms_norm(b.residual, self._attention_norm, self._spec.norm_eps, b.hidden)
        (self._attention.prepare if queries else self._attention.prepare_keys)(ops, b)
        ops.store(b.cached, b.batch, cache)

    def attend(self, ops: Ops, b: Buffers, cache: Tensor) -> None:
        self._attention.attend(ops, b, cache)
        ops.project(b.attended, (self._attention_output, b.update))
        ops.add(b.update, self._spec.residual_scale, b.residual)

    def feed_forward(self, ops: Ops, b: Buffers, experts: Experts) -> Iterator[None]:
        """It pauses wherever the routed experts are at work."""
        spec, index = self._spec, self._index

        def join() -> None:
            ops.add(b.update, spec.residual_scale, b.residual)

        if spec.defers(index - 1):
            yield
            experts.wait(b.update)
        hidden = b.late_hidden if spec.defers(index) else b.hidden
        ops.rms_norm(b.residual, self._mlp_norm, spec.norm_eps, hidden)
        if spec.defers(index - 1):
            join()
        if self._router is not None:
            ids, weights = b.expert_ids, b.expert_weights
            ops.project(hidden, (self._router, b.expert_logits))
            ops.route(b.expert_logits, self._router_bias, spec.routing, ids, weights)
            if spec.defers(index):
                ops.defer(weights, spec.routing.deferred, ids, b.late_ids)
            experts.submit(index, hidden, ids, weights)
        if self._mlp is not None:
            ops.mlp(hidden, *self._mlp, b.update)
            join()
        if self._router is not None:
            yield
            experts.wait(b.update)
            if spec.defers(index):
                experts.submit(index, hidden, b.late_ids, weights)
            join()
