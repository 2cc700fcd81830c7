"""Which routed experts a token gets, and how much of each."""

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.errors import UserError
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.weights import WeightSource


class ExpertRouter:
    def __init__(self, weights: WeightSource, layer: int) -> None:
        spec = weights.spec
        self._routing, self._defers = spec.routing, spec.defers(layer)

        def optional(name: str, *shape: int) -> Tensor:
            return weights.vector(name).reshape(shape) if name in weights else None

        self._matrix = weights.matrix("ffn_gate_inp")
        self._logit_biases = optional("ffn_gate_inp.bias", -1)
        self._choice_biases = optional("exp_probs_b", -1)
        if self._choice_biases is None:
            self._choice_biases = weights.ops.zeros((spec.routing.experts,))
        self._by_token = _token_routes(weights) if "ffn_gate_tid2eid" in weights else None
        self._output_biases = optional("ffn_down_biases", -1, spec.hidden)

    def route(self, ops: Ops, b: Buffers, hidden: Tensor) -> None:
        logits, results = b.expert_logits, (self._routing, b.expert_ids, b.expert_weights)
        ops.project(hidden, (self._matrix, logits))
        if self._logit_biases is not None:
            ops.add_bias(self._logit_biases, logits)
        if self._by_token is None:
            ops.route(logits, self._choice_biases, *results)
        else:
            ops.route_by_token(logits, self._by_token, b.tokens, *results)

    def add_biases(self, ops: Ops, b: Buffers) -> None:
        """Those of the experts' outputs, since each slice of an expert would add them again."""
        if self._output_biases is None:
            return
        for ids in (b.expert_ids, b.late_ids)[: 1 + self._defers]:
            ops.add_rows(self._output_biases, ids, b.expert_weights, b.update)


def _token_routes(weights: WeightSource) -> Tensor:
    ids, spec = weights.floats("ffn_gate_tid2eid"), weights.spec
    if not 0 <= ids.min() <= ids.max() < spec.routing.experts:
        raise UserError("The model routes tokens to experts that it lacks. Download it again.")
    return weights.constant(ids.reshape(spec.vocab_size, -1))
