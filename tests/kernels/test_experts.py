import numpy as np
import pytest

from moeray.kernels import _native
from moeray.kernels.activation import SWIGLU
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import FORMATS
from tests.kernels.cases import CPUS, error, weights

WIDTH = 256


def make_experts(formats, rng, inner=256):
    """Packed matrices and their values, by expert."""
    shapes = (inner, WIDTH), (inner, WIDTH), (WIDTH, inner)
    made = [
        [weights(f, *shape, rng) for f, shape in zip(three, shapes, strict=True)]
        for three in formats
    ]
    return [[m for m, _ in e] for e in made], [[v for _, v in e] for e in made]


def feed_forward(x, gate, up, down):
    g = x @ gate.T
    return (g * (1 + np.tanh(g / 2)) / 2 * (x @ up.T)) @ down.T


def reference(values, x, ids, shares):
    by_expert = np.stack([feed_forward(x, *expert) for expert in values])
    chosen = by_expert[ids, np.arange(len(x))[:, None]]
    return (chosen * (shares * (ids >= 0))[..., None]).sum(axis=1)


def compute(threads, packed, x, ids, shares, layer=3):
    out = np.full_like(x, np.nan)
    _native.Shard(WIDTH, {3: packed}, SWIGLU).compute(threads, layer, x, ids, shares, out)
    return out


def inputs(rng, tokens, experts, active=2):
    ids = np.argsort(rng.random((tokens, experts)))[:, :active].astype(np.int32)
    x = rng.standard_normal((tokens, WIDTH), np.float32)
    return x, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32)


@pytest.mark.parametrize("tokens", [0, 1, 7, 300])
def test_every_format_mixed_in_a_layer(ops, tokens, rng):
    formats = np.stack([rng.permutation(list(FORMATS)) for _ in range(3)], axis=1).tolist()
    packed, values = make_experts(formats, rng)
    batch = inputs(rng, tokens, len(formats), active=4)
    assert error(compute(ops.threads, packed, *batch), reference(values, *batch)) < 0.04


def test_all_tokens_on_one_expert_and_skipped_ids(ops, rng):
    packed, values = make_experts([["Q8_0", "Q8_0", "Q5_0"]] * 3, rng, inner=96)
    x, ids, shares = inputs(rng, 500, 3)
    ids[:] = 1, -1
    ids[17] = -1
    out = compute(ops.threads, packed, x, ids, shares)
    assert error(out, reference(values, x, ids, shares)) < 0.03
    assert not out[17].any()


@pytest.mark.parametrize("size", [1, 300])
def test_the_activation_is_exact_for_small_and_huge_gates(ops, size, rng):
    (packed,), (values,) = make_experts([["F32"] * 3], rng, inner=64)
    x = size * rng.standard_normal((5, WIDTH), np.float32)
    out = np.empty_like(x)
    ops.mlp(x, *packed, SWIGLU, out)
    assert error(out, feed_forward(x, *values)) < 1e-5


def test_the_thread_count_changes_nothing(ops, rng):
    packed, _ = make_experts([["Q4_K", "Q4_K", "Q6_K"]] * 8, rng)
    batch = inputs(rng, 260, 8)
    one, five = (
        compute(ThreadPool((CPUS * 5)[:n], ops.threads.isa), packed, *batch) for n in (1, 5)
    )
    np.testing.assert_array_equal(one, five)


@pytest.mark.parametrize("tokens", [1, 7, 300])
@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "Q8_0", "FP8"])
def test_rounding_a_token_once_for_all_its_experts_changes_nothing(ops, format, tokens, rng):
    packed, _ = make_experts([[format] * 3] * 4 + [["Q5_0", format, format]] * 2, rng)
    x, ids, shares = inputs(rng, 4 * tokens, 6, active=3)
    ids[tokens:] = -1  # with so many idle tokens, each expert rounds its own
    once = compute(ops.threads, packed, x[:tokens], ids[:tokens], shares[:tokens])
    np.testing.assert_array_equal(once, compute(ops.threads, packed, x, ids, shares)[:tokens])


def test_bad_requests_raise(ops, rng):
    packed, _ = make_experts([["Q8_0"] * 3] * 2, rng, inner=32)
    x, ids, shares = inputs(rng, 3, 2)
    with pytest.raises(ValueError, match="out of range"):
        compute(ops.threads, packed, x, ids + 1, shares)
    with pytest.raises(ValueError, match="that layer"):
        compute(ops.threads, packed, x, ids, shares, layer=4)
    with pytest.raises(ValueError, match="ids and weights"):
        compute(ops.threads, packed, x, ids[:2], shares)
    with pytest.raises(ValueError, match="hidden width"):
        compute(ops.threads, [packed[0][::-1]], x, ids, shares)
