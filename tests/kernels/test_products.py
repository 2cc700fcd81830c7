import gguf
import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.matrix import FORMATS, Arena, Matrix, allocate, pack, packed_bytes, unpack
from tests.kernels.cases import CPUS, error, exact_inputs, stored, weights
from tests.support.quants import GGUF_TYPES

every_format = pytest.mark.parametrize("format", FORMATS)


def project(ops, x, matrix):
    out = np.full((len(x), matrix.rows), np.nan, np.float32)
    ops.project(x, (matrix, out))
    return out


def has_tiles(ops):
    return "amx" in ops.threads.isa or "bf16" in ops.threads.isa


def limit(ops, format):
    """Exact inputs are multiplied exactly, except where tiles round weights to bfloat16."""
    layout = FORMATS[format]
    exact = layout.subs in ("bytes", "nibbles", "indexed") or format in ("BF16", "F16", "F32")
    rounds = not exact if "amx" in ops.threads.isa else has_tiles(ops) and format == "FP8"
    return 4e-3 if rounds else 1e-5


@pytest.mark.parametrize("format", [*GGUF_TYPES, "FP8", "INT4"])
def test_packing_loses_nothing(format, rng):
    raw, values = stored(format, rng.standard_normal((45, 512), np.float32), rng)
    np.testing.assert_allclose(unpack(pack(format, raw, 512)), values, rtol=1e-6, atol=1e-7)


@every_format
def test_products_match_the_dequantized_weights(ops, format, rng):
    block = FORMATS[format].block
    for tokens in (1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 16, 17, 22, 35, 83, 101):
        rows, columns = rng.integers(8, 80), block * rng.integers(1, 800 // block + 1)
        matrix, values = weights(format, rows, columns, rng)
        x = exact_inputs(rng, tokens, columns)
        got = project(ops, x, matrix)
        assert error(got, x @ values.T) < limit(ops, format), (tokens, rows, columns)


@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q5_K"])
def test_minimums_count_in_a_wide_matrix(ops, format, rng):
    """Tiles take the minimums of 2,048 columns at a time, or of 1,024."""
    matrix, values = weights(format, 32, 19 * 256, rng)
    x = exact_inputs(rng, 40, 19 * 256)
    assert error(project(ops, x, matrix), x @ values.T) < 1e-5


@pytest.mark.parametrize("format", ["Q8_0", "Q4_1", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_scale_with_all_its_bits_set_spoils_its_row(ops, format, tokens, rng):
    layout = FORMATS[format]
    for at in (layout.d_at, layout.block_bytes - 64):  # the same place, unless it has minimums
        matrix, _ = weights(format, 32, 256, rng)
        matrix.panels[0, at + 6 : at + 8] = 0xFF
        out = project(ops, np.ones((tokens, 256), np.float32), matrix)
        assert (np.isnan(out) == (np.arange(32) == 3)).all()


@every_format
def test_rounded_activations_stay_close(ops, format, rng):
    matrix, values = weights(format, 64, 512, rng)
    for tokens, size in ((1, 1e-20), (5, 1), (40, 1e20), (90, 1e20)):
        x = rng.standard_normal((tokens, 512), np.float32) * np.float32(size)
        bound = 1e-4 if format in ("BF16", "F16", "F32") else 0.015
        assert error(project(ops, x, matrix), x @ values.T) < bound


@pytest.mark.parametrize("format", [f for f, layout in FORMATS.items() if layout.kind == "integer"])
def test_extreme_codes_do_not_overflow(ops, format, rng):
    layout = FORMATS[format]
    largest_scale = 0x80 if layout.subs == "bytes" and not layout.has_min else 0x3F
    for byte in (0x00, 0xFF, 0x77):
        matrix, _ = weights(format, 32, 256, rng)
        blocks = matrix.panels.reshape(-1, layout.block_bytes)
        blocks[:, : layout.indices_at or layout.subs_at] = byte
        blocks[:, layout.subs_at : layout.shifts_at] = largest_scale
        blocks[:, layout.shifts_at : layout.d_at] = byte
        values = unpack(matrix).astype(np.float64)
        for tokens in (2, 20, 90):
            x = np.ones((tokens, 256), np.float32)
            x[::2] = -1
            bound = limit(ops, format) * np.abs(values).sum(axis=1).max()
            assert np.abs(project(ops, x, matrix) - x @ values.T).max() <= bound


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "BF16"])
@pytest.mark.parametrize("tokens", [3, 40, 90])
def test_a_broken_token_shows_and_spoils_no_other(ops, format, tokens, rng):
    matrix, _ = weights(format, 32, 256, rng)
    x = rng.standard_normal((tokens, 256), np.float32)
    x[2] = 0
    clean = project(ops, x, matrix)
    x[0, 5], x[1, 200] = np.nan, np.inf
    out = project(ops, x, matrix)
    assert not np.isfinite(out[:2]).any()
    assert (out[2] == 0).all()
    np.testing.assert_array_equal(out[2:], clean[2:])


@every_format
def test_vectors_give_a_token_the_same_result_in_any_batch(ops, format, rng):
    matrix, _ = weights(format, 64, 512, rng)
    x = rng.standard_normal((16 if has_tiles(ops) else 30, 512), np.float32)
    alone = np.concatenate([project(ops, row[None], matrix) for row in x])
    np.testing.assert_array_equal(project(ops, x, matrix), alone)


def test_formats_mix_and_outputs_may_be_strided(ops, rng):
    formats = "Q4_K", "F16", "Q6_K", "Q4_K"
    parts = [weights(format, 40, 256, rng) for format in formats]
    x = exact_inputs(rng, 100, 512)[:, :256]
    out = np.zeros((100, 4, 41), np.float32)
    ops.project(x, *((matrix, out[:, i, :40]) for i, (matrix, _) in enumerate(parts)))
    for i, (_, values) in enumerate(parts):
        assert error(out[:, i, :40], x @ values.T) < limit(ops, formats[i])
    assert not out[:, :, 40].any()


def test_offsets_past_two_gigabytes(rng):
    """Only the last panel is written, so the rest takes no memory."""
    last, values = weights("F32", 32, 4096, rng)
    rows = 32 * 4200
    panels = allocate(packed_bytes("F32", rows, 4096), huge_pages=False).reshape(4200, -1)
    assert panels[:-1].nbytes > 2**31
    panels[-1] = last.panels
    matrix, x = Matrix("F32", rows, 4096, panels), exact_inputs(rng, 1, 4096)
    ops = CpuOps(ThreadPool(CPUS[:4]))
    assert error(project(ops, x, matrix)[:, -32:], x @ values.T) < 1e-5
    row = np.empty((1, 4096), np.float32)
    ops.embed(matrix, np.array([rows - 1], np.int32), 1.0, row)
    np.testing.assert_array_equal(row[0], values[-1])


@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("target", ["Q8_0", "Q4_0"])
def test_quantizing_is_as_good_as_gguf(source, target, rng):
    raw, values = stored(source, rng.standard_normal((40, 256), np.float32), rng)
    theirs = stored(target, values, rng)[1]
    ours = unpack(pack(source, raw, 256, to=target))
    assert np.linalg.norm(ours - values) <= 1.01 * np.linalg.norm(theirs - values)


def test_a_weight_that_is_not_a_number_stays_so(ops, rng):
    floats, fp8 = (stored(f, np.ones((32, 128), np.float32), rng)[0].copy() for f in ("F32", "FP8"))
    floats.view(np.float32)[3, 9], fp8[3, 9] = np.nan, 0x7F
    quantized = [pack("F32", floats, 128, to=target) for target in ("Q8_0", "Q4_0")]
    for matrix in (pack("FP8", fp8, 128), *quantized):
        (out,) = project(ops, np.ones((1, 128), np.float32), matrix)
        assert np.flatnonzero(np.isnan(out)).tolist() == [3]


@pytest.mark.parametrize("target", ["F16", "BF16"])
def test_halving_rounds_as_gguf_does(target, rng):
    values = (rng.standard_normal((32, 256)) * 10.0 ** rng.integers(-9, 4, (32, 256))).astype("f4")
    kind = gguf.GGMLQuantizationType[target]
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    np.testing.assert_array_equal(unpack(pack("F32", values.view("u1"), 256, to=target)), expected)


def test_an_arena_puts_matrices_side_by_side_and_never_overlaps_them(monkeypatch):
    monkeypatch.setattr("moeray.kernels.matrix.SLAB_BYTES", 1 << 20)
    arena, sizes = Arena(), [100, 70_000, 1_000_000, 3_000_001, 64, 65_536]
    pieces = [arena.take(size) for size in sizes]
    for number, piece in enumerate(pieces):
        piece += number + 1
    assert [len(piece) for piece in pieces] == sizes
    assert all((piece == number + 1).all() for number, piece in enumerate(pieces))
    assert all(piece.ctypes.data % 4096 == 0 for piece in pieces)
    assert 0 < pieces[1].ctypes.data - pieces[0].ctypes.data <= 65_536


def test_bad_arguments_raise(ops, rng):
    matrix, _ = weights("Q8_0", 32, 64, rng)
    x, out = np.zeros((2, 64), np.float32), np.zeros((2, 32), np.float32)
    cut = Matrix("Q8_0", 64, 64, matrix.panels)
    for message, arguments in {
        "a column for each": (x[:, :32], (matrix, out)),
        "out must be": (x, (matrix, out[:1])),
        "wrong type": (x.astype(np.float64), (matrix, out)),
        "contiguous$": (np.zeros((2, 128), np.float32)[:, ::2], (matrix, out)),
        "of its size": (x, (cut, np.zeros((2, 64), np.float32))),
        "no kernels": (x, (Matrix("Q9", 32, 64, matrix.panels), out)),
    }.items():
        with pytest.raises(ValueError, match=message):
            ops.project(*arguments)
    with pytest.raises(ValueError, match="stored rows"):
        pack("Q8_0", np.zeros((32, 60), np.uint8), 64)
    with pytest.raises(ValueError, match="only floats"):
        pack("Q8_0", np.zeros((32, 68), np.uint8), 64, to="Q4_0")
