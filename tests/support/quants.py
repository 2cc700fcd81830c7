"""Weights in any GGUF type."""

from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from moeray.kernels.matrix import FORMATS

GGUF_TYPES = [name for name in FORMATS if name in Type.__members__]
# Where a block's float16 scales lie, for the types that the gguf package cannot quantize.
_SCALES_AT = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    **{type: (0,) for type in Type if type.name.startswith("IQ")},
}


class Encoded(NamedTuple):
    raw: np.ndarray  # [..., rows, row bytes] uint8
    type: Type

    def floats(self) -> np.ndarray:
        return gguf.dequantize(self.raw, self.type)


def encode(values: np.ndarray, type: Type, rng: np.random.Generator) -> Encoded:
    """`values` quantized; or, where gguf cannot, random blocks with the same spread."""
    if type not in _SCALES_AT:
        raw = gguf.quantize(np.ascontiguousarray(values), type)
        return Encoded(raw.view(np.uint8), type)
    columns, size = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (values.size // columns, size), np.uint8)

    def sample(scales):
        for at, scale in zip(_SCALES_AT[type], scales, strict=False):
            _set_scale(blocks, type, at, np.array([scale], np.float16))
        return gguf.dequantize(blocks[:256], type)

    centring = -sample((1, 0)).mean() / sample((0, 1)).mean() if _SCALES_AT[type][1:] else 0
    scale = values.std() / sample((1, centring)).std()
    sample((scale, scale * centring))
    return Encoded(blocks.reshape(*values.shape[:-1], -1), type)


def _set_scale(blocks: np.ndarray, type: Type, at: int, scale: np.ndarray) -> None:
    if type == Type.IQ1_M:  # a nibble of it tops each of the last four words
        words = blocks.view(np.uint16)[:, -4:]
        words[:] = words & 0xFFF | scale.view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
    else:
        blocks[:, at : at + 2] = scale.view(np.uint8)
