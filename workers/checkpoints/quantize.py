"""The formats that tensors are packed in, and the memory that they then take."""

from typing import Literal, TypeAlias

from moeray.kernels.matrix import TYPES, packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed, split_name
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.weights import FLOAT_FORMATS

Quantize: TypeAlias = Literal["q8", "q4"] | None


def packed_format(tensor: StoredTensor, quantize: Quantize) -> str:
    if quantize is None or tensor.format not in FLOAT_FORMATS or tensor.precision == "exact":
        return TYPES[tensor.format].format if tensor.format in TYPES else tensor.format
    return "Q8_0" if "q8" in (quantize, tensor.precision) else "Q4_0"


def weight_sizes(checkpoint: Checkpoint, quantize: Quantize) -> dict[str, int]:
    """The bytes that each tensor takes on any device, but for routed experts and a tied head."""
    sizes, mixers = {}, checkpoint.spec.mixers
    for name, tensor in checkpoint.tensors.items():
        if is_routed(name) or (name == "output" and checkpoint.tied_head):
            continue
        (layer, part), format = split_name(name), packed_format(tensor, quantize)
        if tensor.rows == 1:
            sizes[name] = 4 * tensor.columns
        elif layer is not None and (own := mixers[layer].matrix_bytes(part, tensor.format, format)):
            sizes[name] = own
        else:
            sizes[name] = packed_bytes(format, tensor.rows, tensor.columns)
    return sizes
