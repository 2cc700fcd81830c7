"""Which instruction set to run. Each must first agree with the portable kernels."""

import functools
import logging
import os

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.activation import Activation
from moeray.kernels.matrix import FORMATS, TYPES, Matrix, pack
from moeray.kernels.ops import (
    PAGE_TOKENS,
    RING_ROWS,
    Batch,
    DeltaInputs,
    DeltaState,
    LatentMatrices,
)

ISAS: tuple[str, ...] = tuple(_native.usable_isas())  # on this CPU, fastest first
# The others multiply few tokens in one arithmetic and many in another.
INVARIANT_ISAS = tuple(isa for isa in ISAS if not isa.startswith(("amx", "avx512_bf16")))
TOLERANCE = 0.03  # of a result's typical size; tiles round to bfloat16 where vectors round to int8
TOKENS = 104
# Each count has loops of its own.
PIECES = slice(0, 90), slice(90, 100), slice(100, 103), slice(103, None)

logger = logging.getLogger(__name__)


@functools.cache
def trusted_isa(wanted: str | None = None) -> str:
    """`wanted`, or the fastest; or the next slower one, with an error logged, if it is wrong."""
    if wanted is not None and wanted not in ISAS:
        raise ValueError(f"This CPU cannot run {wanted}. Choose one of: {', '.join(ISAS)}.")
    *faster, portable = ISAS[ISAS.index(wanted) if wanted else 0 :]
    for isa in faster:
        expected = sample_results(portable)
        wrong = [name for name, got in sample_results(isa).items() if differs(got, expected[name])]
        if not wrong:
            return isa
        logger.error(
            "The %s kernels give WRONG RESULTS on this CPU, for %s. Stepping down to slower ones. "
            "Please report this, with the output of lscpu.",
            isa,
            ", ".join(wrong),
        )
    return portable


def differs(got: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    errors = np.linalg.norm(got - expected, axis=-1)
    return not np.all(errors <= TOLERANCE * np.linalg.norm(expected, axis=-1))


def sample_results(isa: str) -> dict[str, NDArray[np.float32]]:
    """Every format's product, an expert, each kind of attention, the indexer and the delta rule."""
    device = _native.Device([min(os.sched_getaffinity(0))], isa)
    random = np.random.default_rng(0)
    x = random.standard_normal((TOKENS, 512), np.float32)
    results = {}
    for format in FORMATS:
        matrix = sample_matrix(format, 32, 512, random)
        results[format] = out = np.zeros((TOKENS, matrix.rows), np.float32)
        for rows in PIECES:
            _native.project(device, x[rows], (matrix, out[rows]))

    def floats(rows: int, columns: int, to: str = "F32") -> Matrix:
        values = random.standard_normal((rows, columns), np.float32) / columns**0.5
        return pack("F32", values.view(np.uint8), columns, to=to)

    results["experts"] = out = np.zeros_like(x)
    _native.mlp(
        device, x, floats(64, 512), floats(64, 512), floats(512, 64), Activation(1, 2, 1), out
    )

    def batch(rows: slice) -> Batch:
        positions = np.arange(TOKENS, dtype=np.int32)[rows]
        zeros = np.zeros_like(positions)
        return Batch(positions, zeros, np.array([[0, 1]], np.int32), zeros, zeros - 1)

    cache = np.zeros((2, PAGE_TOKENS, 128), np.uint16)
    _native.store(device, x[:, -128:], batch(slice(None)), cache)
    queries = x[:, :256].reshape(TOKENS, 4, 64)
    up = LatentMatrices(4, floats(4 * 96, 32), floats(4 * 32, 96), floats(4 * 64, 96, "BF16"))
    grouped, latent = np.zeros_like(queries), np.zeros((TOKENS, 4, 32), np.float32)
    for rows in PIECES:
        _native.attend_grouped(device, queries[rows], cache, batch(rows), 0.125, grouped[rows])
        _native.attend_latent(device, queries[rows], up, cache, batch(rows), 0.125, latent[rows])

    results["sparse attention"] = out = np.zeros_like(latent)
    recent = np.add.outer(np.arange(TOKENS), np.arange(-89, 1)).astype(np.int32)
    for rows in PIECES:  # the first masks, and the others gather
        _native.attend_sparse(
            device, queries[rows], up, cache, batch(rows), recent[rows], 1, 0.125, out[rows]
        )

    results["convolution"] = mixed = np.zeros_like(x)
    results["the delta rule"] = out = np.zeros((TOKENS, 4, 64), np.float32)
    history = np.zeros((1, RING_ROWS, 512), np.float32)
    state = DeltaState(*(np.zeros((1, 4, n), np.float32) for n in DeltaState.widths(64).values()))
    for rows in PIECES:
        _native.convolve(device, x[rows], x[:4] / 16, 1, True, history, batch(rows), mixed[rows])
        heads = np.split(mixed[rows].reshape(-1, 8, 64), [2, 4], axis=1)
        gates = x[rows, :4], x[rows, 4:8], -np.abs(x[0, :4]) / 8, x[1, :4]
        inputs = DeltaInputs(heads[0], heads[1], heads[2], *gates, tiled=False)
        _native.delta_rule(device, inputs, state, batch(rows), out[rows])

    results["decays by channel"] = out = np.zeros_like(out)
    widths = DeltaState.widths(64, by_channel=True).values()
    state = DeltaState(*(np.zeros((1, 4, n), np.float32) for n in widths))
    heads = np.split(mixed.reshape(-1, 8, 64), [2, 4], axis=1)
    gates = x[:, :4], x[:, 256:], -np.abs(x[0, :4]), x[1, :256]
    inputs = DeltaInputs(heads[0], heads[1], heads[2], *gates, tiled=False, decay_floor=-1)
    _native.delta_rule(device, inputs, state, batch(slice(None)), out)

    # As which positions are in, since a near tie may go either way.
    chosen = np.zeros((TOKENS, 24), np.int32)
    _native.choose(device, queries, x[:, 256:260], cache, batch(slice(None)), chosen)
    picked = np.eye(TOKENS + 1, dtype=np.float32)[chosen].sum(axis=1).reshape(1, -1)
    return {**results, "attention": grouped, "latent attention": latent, "the indexer": picked}


def sample_matrix(format: str, rows: int, columns: int, random: np.random.Generator) -> Matrix:
    """Bytes like 0b?0111??? make a moderate, finite number wherever a float's exponent falls."""
    stored = TYPES[format]
    raw = random.integers(0, 256, (rows, stored.row_bytes(columns)), np.uint8)
    raw = raw & 0b1011_1111 | 0b0011_1000
    raw[:, : stored.row_scale_bytes] = 0b0011_1000  # or one row's rounding would outweigh the rest
    if format == "MXFP4":
        raw[:, :: stored.block_bytes] = 127
    return pack(format, raw, columns)
