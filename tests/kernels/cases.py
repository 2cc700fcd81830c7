"""Random weights in every format, each beside what a dequantizer reads in it.

That is not ours, but for the types that test_types.py checks.
"""

import os
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np

from moeray.kernels.matrix import FORMATS, pack, unpack
from tests.support.quants import OtherType, encode

CPUS = sorted(os.sched_getaffinity(0))


def stored(format, values, rng):
    """Rows as a checkpoint holds them, and their values."""
    rows, columns = values.shape
    if format in ("FP8", "INT4"):
        return _scaled_blocks(format, values.reshape(rows, -1, FORMATS[format].block))
    encoded = encode(values, gguf.GGMLQuantizationType[format], rng)
    if format == "NVFP4":
        blocks = encoded.raw.reshape(rows, -1, 72)
        scales = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1)).astype(np.float32)
        raw = np.concatenate([scales.view(np.uint8), blocks], axis=-1)
        return raw.reshape(rows, -1), encoded.floats() * scales[..., 0].repeat(128, axis=1)
    return encoded.raw, encoded.floats().reshape(rows, columns)


def _scaled_blocks(format, blocks):
    largest = np.abs(blocks).max(axis=-1, keepdims=True)
    if format == "FP8":
        scales = largest / np.float32(448)
        numbers = (blocks / scales).astype(ml_dtypes.float8_e4m3fn)
        codes = numbers.view(np.uint8)
    else:
        scales = (largest / 8).astype(ml_dtypes.bfloat16)
        numbers = np.clip(np.round(blocks / scales.astype(np.float32)), -8, 7)
        nibbles = (numbers + 8).astype(np.uint8)
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    raw = np.concatenate([scales.view(np.uint8), codes], axis=-1)
    values = numbers.astype(np.float32) * scales.astype(np.float32)
    return raw.reshape(len(raw), -1), values.reshape(len(raw), -1)


def weights(format, rows, columns, rng):
    """A packed matrix that keeps its input's size, and its values."""
    values = rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
    if format in OtherType.__members__:
        whole = np.resize(values, (rows + -rows % 8, columns))  # as interleaved types need
        matrix = replace(
            pack(format, encode(whole, OtherType[format], rng).raw, columns), rows=rows
        )
        return matrix, unpack(matrix).astype(np.float64)
    raw, exact = stored(format, values, rng)
    return pack(format, raw, columns), exact.astype(np.float64)


def exact_inputs(rng, tokens, columns):
    """Values that neither 8-bit integers nor bfloat16 round, whatever the block size."""
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::32] = rng.choice([-127, 127], (tokens, columns // 32))
    stretch_scales = 2.0 ** rng.integers(-8, -4, (tokens, -(-columns // 256)))
    return x * stretch_scales.repeat(256, axis=1)[:, :columns].astype(np.float32)


def bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float64)


def error(got, expected):
    """The worst row's, relative to that row's size."""
    size = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    return (np.linalg.norm(got - expected, axis=-1) / size).max(initial=0)
