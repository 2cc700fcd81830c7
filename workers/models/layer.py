"""One layer's weights, and its share of a step."""

from collections.abc import Iterator, Mapping

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.experts import Experts
from moeray.workers.models.mixers import MIXERS
from moeray.workers.models.residual import load_residual
from moeray.workers.models.routing import ExpertRouter
from moeray.workers.models.weights import WeightSource


class Layer:
    def __init__(self, weights: WeightSource, index: int, state: Mapping[str, Tensor]) -> None:
        self._spec = spec = weights.spec
        self._index, weights = index, weights.layer(index)
        self._mixer_residual = load_residual(weights, "attn", index)
        self.mixer = MIXERS[type(spec.mixers[index])](spec.mixers[index], weights, state)
        self._mlp_residual = load_residual(weights, "ffn", index)
        self._mlp = None  # dense, or shared experts
        if "ffn_down" in weights:
            self._mlp = tuple(weights.matrix(f"ffn_{part}") for part in ("gate", "up", "down"))
        gated = "ffn_shared_gate" in weights
        self._shared_gate = weights.vector("ffn_shared_gate") if gated else None
        self._router = ExpertRouter(weights, index) if "ffn_gate_inp" in weights else None

    def run(self, ops: Ops, b: Buffers, experts: Experts, unread: int = 0) -> Iterator[None]:
        """It yields as `feed_forward` does. The first `unread` tokens get no result."""
        mixer, mixed = self.mixer.spec, b
        wanted = b.part(slice(unread, None)) if unread else b
        if self._spec.defers(self._index - 1) and len(wanted.tokens):
            late = wanted.late_hidden, wanted.late_ids, wanted.expert_weights
            experts.submit(self._index - 1, *late)
        if unread and not (mixer.sequence_arrays() or mixer.reads_earlier_layer()):
            self.extend_cache(ops, b.part(slice(unread)), queries=False)
            mixed = wanted
        if len(mixed.tokens):
            self.extend_cache(ops, mixed)
            self.mix(ops, mixed)
        if len(wanted.tokens):
            yield from self.feed_forward(ops, wanted, experts)

    def extend_cache(self, ops: Ops, b: Buffers, queries: bool = True) -> None:
        """Without `queries`, the step cannot go on to `mix`."""
        self._mixer_residual.read(ops, b, b.residual, b.hidden)
        own = b.of(self.mixer.spec)
        self.mixer.project(ops, own, queries)
        self.mixer.store(ops, own)

    def mix(self, ops: Ops, b: Buffers) -> None:
        self.mixer.mix(ops, b.of(self.mixer.spec))
        self._mixer_residual.write(ops, b)

    def feed_forward(self, ops: Ops, b: Buffers, experts: Experts) -> Iterator[None]:
        """It yields wherever the routed experts are at work."""
        spec, index = self._spec, self._index

        def join() -> None:
            self._mlp_residual.write(ops, b)

        if spec.defers(index - 1):
            yield
            experts.wait(b.update)
        hidden = b.late_hidden if spec.defers(index) else b.hidden
        self._mlp_residual.read(ops, b, b.residual, hidden)
        if spec.defers(index - 1):
            join()
        ids, weights = b.expert_ids, b.expert_weights
        if self._router is not None:
            self._router.route(ops, b, hidden)
            if spec.defers(index):
                ops.defer(weights, spec.routing.deferred, ids, b.late_ids)
            experts.submit(index, hidden, ids, weights)
        if self._mlp is not None:
            gate, up, down = self._mlp
            ops.mlp(hidden, gate, up, down, spec.activation, b.update)
            if self._shared_gate is not None:
                ops.gate_by_dot(hidden, self._shared_gate, b.update)
            join()
        if self._router is not None:
            yield
            experts.wait(b.update)
            self._router.add_biases(ops, b)
            join()
