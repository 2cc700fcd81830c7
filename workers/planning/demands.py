"""What a model must read and compute, whatever the machine."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from moeray.kernels.kv import KvDtype, row_bytes
from moeray.kernels.matrix import packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.quantize import Quantize, packed_format
from moeray.workers.models.slots import snapshot_bytes


@dataclass
class Matrices:
    nbytes: int = 0
    operations: float = 0  # for one token
    weights: Counter[str] = field(default_factory=Counter)  # by packed format


class Demands:
    """Routing is taken to be even."""

    def __init__(
        self, checkpoint: Checkpoint, quantize: Quantize = None, kv_dtype: KvDtype = "bf16"
    ) -> None:
        self._checkpoint, self._quantize, self._kv_dtype = checkpoint, quantize, kv_dtype
        self._mixers, routing = checkpoint.spec.mixers, checkpoint.spec.routing
        self.layers = checkpoint.spec.main_layers
        self._used = routing.active / max(routing.experts, 1)
        self.experts = self.matrices(is_routed)
        self.experts.operations *= self._used
        self.head = self.matrices(lambda name: name == "output")
        self.others = self.matrices(lambda name: name.startswith("blk.") and not is_routed(name))

    def matrices(self, named: Callable[[str], bool]) -> Matrices:
        total = Matrices()
        for name, tensor in self._checkpoint.tensors.items():
            if tensor.rows > 1 and named(name):
                format = packed_format(tensor, self._quantize)
                total.nbytes += packed_bytes(format, tensor.rows, tensor.columns)
                total.operations += 2 * tensor.rows * tensor.columns
                total.weights[format] += tensor.rows * tensor.columns
        return total

    def touched(self, tokens: int) -> float:
        """The share of the experts that a step reads."""
        return 1 - (1 - self._used) ** tokens

    def attention_operations(self, depth: int, expanded: bool = False) -> int:
        """One token's. Dense MLA takes fewer once a step has `expanded` its keys."""
        return sum(mixer.operations(depth, expanded) for mixer in self._mixers)

    def step_attention(self, tokens: int, depth: int) -> int:
        """One sequence's operations in a step, which expands dense MLA's keys if that pays."""
        expanding = (depth + tokens) * sum(mixer.expanding_operations() for mixer in self._mixers)
        plain, expanded = (self.attention_operations(depth + tokens // 2, e) for e in (False, True))
        return min(tokens * plain, tokens * expanded + expanding)

    def state_bytes(self, depth: int) -> int:
        """That one token reads."""
        values = sum(mixer.values_read(depth) for mixer in self._mixers)
        return row_bytes(values, self._kv_dtype) + snapshot_bytes(self._checkpoint.spec)
