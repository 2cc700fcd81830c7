"""Whether two hosts have the same experts, when neither may read more than its share."""

import hashlib

from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.quantize import Quantize

SAMPLES = 64


def experts_identity(checkpoint: Checkpoint, quantize: Quantize) -> str:
    """Covers every routed matrix's shape and type, and the first row of some."""
    routed = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors) if is_routed(name)]
    shapes = [(tensor.format, tensor.rows, tensor.columns) for tensor in routed]
    active = checkpoint.spec.routing.active  # which sizes the messages
    digest = hashlib.sha256(repr((quantize, active, shapes)).encode())
    for tensor in routed[:: -(-len(routed) // SAMPLES) or 1]:
        digest.update(tensor.row_range(0, 1).raw().tobytes())
    return digest.hexdigest()
