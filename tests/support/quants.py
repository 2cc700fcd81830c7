"""Weights in any GGUF type."""

import math
from enum import IntEnum
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from moeray.kernels.matrix import TYPES, pack, unpack

GGUF_TYPES = [name for name in TYPES if name in Type.__members__]
IK_TYPES = [name for name, stored in TYPES.items() if stored.gguf_id >= 133]
# Those that the gguf package lacks are read by moeray, which tests/kernels/test_types.py checks.
OtherType = IntEnum("OtherType", {name: TYPES[name].gguf_id for name in ("Q2_0", *IK_TYPES)})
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
    type: Type | OtherType

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.type, Type):
            return gguf.quant_shape_from_byte_shape(self.raw.shape, self.type)
        stored = TYPES[self.type.name]
        blocks = (self.raw.shape[-1] - stored.row_scale_bytes) // stored.block_bytes
        return *self.raw.shape[:-1], blocks * stored.block

    def floats(self) -> np.ndarray:
        if isinstance(self.type, Type):
            return _in_long_rows(gguf.dequantize, self.raw, self.type)
        rows = self.raw.reshape(-1, self.raw.shape[-1])
        return unpack(pack(self.type.name, rows, self.shape[-1])).reshape(self.shape)


def _in_long_rows(convert, array: np.ndarray, type: Type) -> np.ndarray:
    """gguf converts 16 rows at a time, so short rows spend their time in Python."""
    joined = array.reshape(-1, array.shape[-1] * math.gcd(math.prod(array.shape[:-1]), 16))
    return convert(joined, type).reshape(*array.shape[:-1], -1)


def type_named(name: str) -> Type | OtherType:
    return Type[name] if name in Type.__members__ else OtherType[name]


def encode(values: np.ndarray, type: Type | OtherType, rng: np.random.Generator) -> Encoded:
    """`values` quantized; or, where gguf cannot, random blocks with the same spread."""
    if isinstance(type, OtherType):
        return _random_rows(values, type, rng)
    if type == Type.NVFP4:
        blocks = rng.integers(0, 256, (values.size // 64, 36), np.uint8)
        scales = values.std() / 3 * rng.uniform(0.5, 1.5, (len(blocks), 4))
        blocks[:, :4] = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return Encoded(blocks.reshape(*values.shape[:-1], -1), type)
    if type not in _SCALES_AT:
        raw = _in_long_rows(gguf.quantize, np.ascontiguousarray(values), type)
        return Encoded(raw.view(np.uint8), type)
    columns, size = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (values.size // columns, size), np.uint8)

    def sample(scales):
        for at, scale in zip(_SCALES_AT[type], scales, strict=False):
            _set_scale(blocks, type, at, np.array([scale], np.float16))
        return _in_long_rows(gguf.dequantize, blocks[:256], type)

    centring = -sample((1, 0)).mean() / sample((0, 1)).mean() if _SCALES_AT[type][1:] else 0
    scale = values.std() / sample((1, centring)).std()
    sample((scale, scale * centring))
    return Encoded(blocks.reshape(*values.shape[:-1], -1), type)


def _random_rows(values: np.ndarray, type: OtherType, rng: np.random.Generator) -> Encoded:
    """For a type whose only floats lead its rows or its blocks."""
    stored, columns = TYPES[type.name], values.shape[-1]
    together, size = stored.interleaved_rows, stored.row_scale_bytes or 2
    raw = rng.integers(0, 256, (values.size // columns, stored.row_bytes(columns)), np.uint8)
    unit = raw.shape[1] if stored.row_scale_bytes else stored.block_bytes
    scales = raw.reshape(-1, together * unit)[:, : together * size].view(f"f{size}")
    scales[:] = rng.uniform(0.5, 1, scales.shape) * rng.choice([-1, 1], scales.shape)
    scales *= values.std() / Encoded(raw[:32], type).floats().std()
    return Encoded(raw.reshape(*values.shape[:-1], -1), type)


def _set_scale(blocks: np.ndarray, type: Type, at: int, scale: np.ndarray) -> None:
    if type == Type.IQ1_M:  # a nibble of it tops each of the last four words
        words = blocks.view(np.uint16)[:, -4:]
        words[:] = words & 0xFFF | scale.view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
    else:
        blocks[:, at : at + 2] = scale.view(np.uint8)
