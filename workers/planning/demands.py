"""What a model must read and compute, whatever the machine."""

from dataclasses import dataclass

from moeray.kernels.kv import KvDtype, row_bytes
from moeray.kernels.matrix import packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.weights import Quantize, packed_format
from moeray.workers.spec import LatentAttention

UP_PROJECTIONS = "attn_k_b", "attn_v_b", "attn_kv_b"


@dataclass
class Matrices:
    nbytes: int = 0
    operations: float = 0  # for one token


class Demands:
    """Routing is taken to be even."""

    def __init__(
        self, checkpoint: Checkpoint, quantize: Quantize = None, kv_dtype: KvDtype = "bf16"
    ) -> None:
        self._spec, self._kv_dtype = checkpoint.spec, kv_dtype
        self._used = self._spec.routing.active / max(self._spec.routing.experts, 1)
        self.experts, self.head, self.up_projections, self.others = (Matrices() for _ in range(4))
        for name, tensor in checkpoint.tensors.items():
            if tensor.rows > 1 and name != "token_embd":
                group = self._group_of(name)
                format = packed_format(name, tensor.format, quantize)
                group.nbytes += packed_bytes(format, tensor.rows, tensor.columns)
                group.operations += 2 * tensor.rows * tensor.columns
        self.experts.operations *= self._used

    def touched(self, tokens: int) -> float:
        """The share of the experts that a step reads."""
        return 1 - (1 - self._used) ** tokens

    def attention_operations(self, depth: int, expanded: bool = False) -> int:
        """One token's. Dense MLA takes fewer once a step has `expanded` its keys."""
        spec, attention, scoring = self._spec, self._spec.attention, 0
        dims = attention.query_dims + attention.value_dims
        if isinstance(attention, LatentAttention) and (spec.indexer or not expanded):
            dims = attention.latent_dims + attention.kv_rank
        if (indexer := spec.indexer) and depth > indexer.top:
            depth, scoring = indexer.top, len(indexer.layers) * depth * indexer.heads * indexer.dims
        return 2 * (spec.layers * depth * attention.heads * dims + scoring)

    def kv_bytes(self, depth: int) -> int:
        """That one token reads."""
        spec = self._spec
        row = row_bytes(spec.attention.cached_dims, self._kv_dtype)
        if not (indexer := spec.indexer):
            return spec.layers * depth * row
        key = row_bytes(indexer.dims, self._kv_dtype)
        chosen = spec.layers * min(depth, indexer.top) * (row - key)
        return chosen + len(indexer.layers) * depth * key

    def _group_of(self, name: str) -> Matrices:
        if is_routed(name):
            return self.experts
        if name == "output":
            return self.head
        return self.up_projections if name.endswith(UP_PROJECTIONS) else self.others
