"""From a checkpoint's tensors to packed weights on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import Matrix, allocate, pack, packed_bytes
from moeray.kernels.ops import LatentMatrices, Ops, Tensor, Weights
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.spec import LatentAttention

Quantize: TypeAlias = Literal["q8", "q4"] | None
Progress: TypeAlias = Callable[[int], None]  # told of each further count of checkpoint bytes


def packed_format(name: str, stored: str, quantize: Quantize) -> str:
    """Routers stay exact. Under q4, the few matrices that suffer most from it get 8 bits."""
    part = name.split(".")[2] if name.startswith("blk.") else name
    exact = part == "ffn_gate_inp" or name.endswith("indexer.proj")
    if quantize is None or stored not in ("F32", "F16", "BF16") or exact:
        return stored
    delicate = part in (
        "token_embd",
        "output",
        "attn_kv_a_mqa",
        "attn_k_b",
        "attn_v_b",
        "attn_kv_b",
        "indexer",
        "nextn",
    )
    return "Q8_0" if quantize == "q8" or delicate else "Q4_0"


def resident_sizes(checkpoint: Checkpoint, quantize: Quantize) -> dict[str, int]:
    """The bytes that each tensor takes on any device, but for routed experts and a tied head."""
    tensors, attention = checkpoint.tensors, checkpoint.spec.attention
    sizes = {}
    for name, tensor in tensors.items():
        if is_routed(name) or (name == "output" and tensor == tensors["token_embd"]):
            continue
        format = packed_format(name, tensor.format, quantize)
        if tensor.rows == 1:
            sizes[name] = 4 * tensor.columns
        elif name.endswith("attn_kv_b") and isinstance(attention, LatentAttention):
            heads, rank = attention.heads, attention.kv_rank
            keys = packed_bytes(_absorb_format(tensor, quantize), heads * rank, attention.nope_dims)
            sizes[name] = keys + packed_bytes(format, heads * attention.value_dims, rank)
        else:
            sizes[name] = packed_bytes(format, tensor.rows, tensor.columns)
    return sizes


def resident_bytes(checkpoint: Checkpoint, quantize: Quantize) -> int:
    """What a `Decoder`'s weights take on the CPU, which keeps MLA's expanding form too."""
    total, attention = sum(resident_sizes(checkpoint, quantize).values()), checkpoint.spec.attention
    if isinstance(attention, LatentAttention):
        rows = attention.heads * (attention.nope_dims + attention.value_dims)
        total += checkpoint.spec.layers * packed_bytes("BF16", rows, attention.kv_rank)
    return total


def _absorb_format(joint: StoredTensor, quantize: Quantize) -> str:
    """Quantized blocks cannot be transposed, and rounding them again would add error."""
    if joint.format in ("F32", "F16", "BF16"):
        return packed_format("attn_k_b", joint.format, quantize)
    return "F16"


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    ops: Ops
    threads: ThreadPool
    quantize: Quantize = None
    progress: Progress | None = None
    memory: Callable[[int], NDArray[np.uint8]] = allocate  # for packed matrices
    index: int | None = None  # of the layer whose tensors are meant

    @property
    def prefix(self) -> str:
        return "" if self.index is None else f"blk.{self.index}."

    def layer(self, index: int) -> "WeightLoader":
        return replace(self, index=index)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def vector(self, name: str) -> Tensor:
        values = self._take(name).floats().reshape(-1)
        out = self.ops.zeros(values.shape)
        self.ops.write(values, out)
        return out

    def matrix(self, name: str) -> Weights:
        return self.ops.place(self._pack(name, self._take(name)))

    def mlp(self) -> tuple[Weights, Weights, Weights]:
        return self.matrix("ffn_gate"), self.matrix("ffn_up"), self.matrix("ffn_down")

    def vocabulary_matrices(self, embedding: bool, head: bool) -> tuple[Weights, Weights]:
        """Those that are asked for, or None. They are one if the checkpoint ties them."""
        tensors = self.checkpoint.tensors
        first = self.matrix("token_embd") if embedding else None
        if embedding and head and tensors["output"] == tensors["token_embd"]:
            return first, first
        return first, self.matrix("output") if head else None

    def latent(self, spec: LatentAttention) -> Weights:
        heads, rank, nope = spec.heads, spec.kv_rank, spec.nope_dims
        if "attn_kv_b" in self:
            joint = self._take("attn_kv_b")
            both = joint.floats().reshape(heads, -1, rank)
            keys = both[:, :nope].transpose(0, 2, 1).reshape(-1, nope)
            absorb = self._pack_floats(keys, _absorb_format(joint, self.quantize))
            rows = joint.raw().reshape(heads, joint.rows // heads, -1)[:, nope:]
            to = packed_format("attn_v_b", joint.format, self.quantize)
            value = self._pack_rows(joint.format, rows.reshape(-1, rows.shape[2]), rank, to)
        else:
            k, v = self._take("attn_k_b"), self._take("attn_v_b")
            by_head = k.floats().reshape(heads, rank, nope).transpose(0, 2, 1)
            both = np.concatenate([by_head, v.floats().reshape(heads, -1, rank)], axis=1)
            absorb, value = self._pack("attn_k_b", k), self._pack("attn_v_b", v)
        expand = self._pack_floats(both.reshape(-1, rank), "BF16")
        return self.ops.place_latent(LatentMatrices(heads, absorb, value, expand))

    def _take(self, name: str) -> StoredTensor:
        tensor = self.checkpoint.tensors[self.prefix + name]
        if self.progress:
            self.progress(tensor.nbytes)
        return tensor

    def _pack(self, name: str, tensor: StoredTensor) -> Matrix:
        to = packed_format(self.prefix + name, tensor.format, self.quantize)
        return self._pack_rows(tensor.format, tensor.raw(), tensor.columns, to)

    def _pack_floats(self, values: NDArray[np.float32], to: str) -> Matrix:
        values = np.ascontiguousarray(values)
        return self._pack_rows("F32", values.view(np.uint8), values.shape[1], to)

    def _pack_rows(self, format: str, raw: NDArray[np.uint8], columns: int, to: str) -> Matrix:
        memory = self.memory(packed_bytes(to, len(raw), columns))
        return pack(format, raw, columns, self.threads, to=to, memory=memory)
