"""A whole expert as one run of bytes: its gate, up and down matrices, which move together."""

from dataclasses import dataclass

from moeray.kernels.matrix import packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize, packed_format
from moeray.workers.errors import UserError

PART_NAMES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
BIAS_NAMES = ("ffn_gate_biases", "ffn_up_biases")  # each has all of a layer's, and does not move


@dataclass(frozen=True)
class Part:
    format: str
    rows: int
    columns: int
    span: slice  # of the expert's bytes


@dataclass(frozen=True)
class PackedExpert:
    """The shape that all the experts of a layer have."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint, layer: int, quantize: Quantize) -> "PackedExpert":
        parts, start = [], 0
        for name in PART_NAMES:
            names = [f"blk.{layer}.{name}.{e}" for e in range(checkpoint.spec.routing.experts)]
            if len(formats := {checkpoint.tensors[each].format for each in names}) > 1:
                raise UserError(
                    f"blk.{layer}.{name} mixes {' and '.join(sorted(formats))}, but a GPU needs "
                    "one type for all the experts of a layer. Use --device cpu."
                )
            tensor = checkpoint.tensors[names[0]]
            shape = packed_format(tensor, quantize), tensor.rows, tensor.columns
            parts.append(Part(*shape, slice(start, start := start + packed_bytes(*shape))))
        return cls(tuple(parts))

    @property
    def nbytes(self) -> int:
        return self.parts[-1].span.stop

    @property
    def width(self) -> int:
        return self.parts[0].rows
