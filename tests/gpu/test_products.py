import numpy as np
import pytest
import torch

from moeray.kernels.activation import SWIGLU, Activation
from moeray.kernels.gpu.stack import Stack, multiply
from moeray.kernels.matrix import FORMATS
from tests.gpu.reference import BFLOAT16, EXACT, assert_near, unwritten
from tests.kernels import cases


def packed(format, rows, columns, seed=0):
    matrix, values = cases.weights(format, rows, columns, np.random.default_rng(seed))
    return matrix, torch.from_numpy(values)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_read_as_gguf_reads_it(ops, format, random):
    matrix, weights = packed(format, 40, 768)
    placed = ops.place(matrix)
    for tokens, limit in ((1, EXACT), (7, EXACT if placed.layout.wide else BFLOAT16)):
        x, rows = random(tokens, 768), unwritten(ops.device, tokens, 64)
        ops.project(x, (placed, rows[:, :40]))
        assert_near(rows[:, :40], x.cpu().double() @ weights.T, limit)
        assert rows[:, 40:].isnan().all()

    embedded = unwritten(ops.device, 2, 768)
    ops.embed(placed, torch.tensor([39, 5], dtype=torch.int32, device=ops.device), 3, embedded)
    assert_near(embedded, 3 * weights[[39, 5]], EXACT)


@pytest.mark.parametrize("size", [1e-12, 1e7])
def test_the_vector_kernel_is_exact_for_tiny_and_huge_activations(ops, size, random):
    matrix, weights = packed("Q8_0", 32, 64)
    x, out = random(1, 64) * size, unwritten(ops.device, 1, 32)
    ops.project(x, (ops.place(matrix), out))
    assert_near(out, x.cpu().double() @ weights.T, EXACT)


@pytest.mark.parametrize(
    ("tokens", "how"),
    [*((n, SWIGLU) for n in (2, 5, 130, 300)), *((n, Activation(0.5, 1.702, 1)) for n in (2, 5))],
)
def test_mlp(ops, tokens, how, random):
    shapes = (("Q4_K", 96, 256), ("Q6_K", 96, 256), ("Q5_0", 64, 96))
    matrices, (gate, up, down) = zip(*(packed(*shape) for shape in shapes), strict=True)
    x, out = random(tokens, 256), unwritten(ops.device, tokens, 64)
    ops.mlp(x, *map(ops.place, matrices), how, out)
    x = x.cpu().double()
    gates, ups = (x @ gate.T).clamp(max=how.limit), (x @ up.T).clamp(-how.limit, how.limit)
    expected = (gates * (how.gain * gates).sigmoid() * (ups + how.shift)) @ down.T
    assert_near(out, expected, EXACT if tokens == 2 else 3 * BFLOAT16)


@pytest.mark.parametrize("format", ["Q5_0", "Q6_K", "IQ2_XS", "FP8", "BF16"])
def test_the_large_tile_takes_float32(device, format, random):
    matrix, weights = packed(format, 40, 512)
    x, out = random(70, 1, 512), unwritten(device, 70, 1, 40)
    multiply(Stack.upload(matrix, device), x, out)
    assert_near(out, x.cpu().double() @ weights.T, BFLOAT16)


@pytest.mark.parametrize("tokens", [2, 9])
def test_each_head_has_its_own_matrix(device, tokens, random):
    matrix, weights = packed("Q8_0", 3 * 32, 128)
    x, out = random(tokens, 3, 192)[:, :, :128], unwritten(device, tokens, 3, 32)
    multiply(Stack.upload(matrix, device, parts=3), x, out)
    expected = torch.einsum("thc,hrc->thr", x.cpu().double(), weights.view(3, 32, 128))
    assert_near(out, expected, BFLOAT16)
