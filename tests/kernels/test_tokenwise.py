from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.kernels.cases import weights


def test_norm_add_and_gather(ops, rng):
    x = rng.standard_normal((300, 101), np.float32)
    weight = rng.standard_normal(101, np.float32)
    expected = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.01) * weight
    out = x.copy()
    ops.rms_norm(out, weight, 0.01, out)
    ops.add(x, 0.5, out)
    picked = np.empty((2, 101), np.float32)
    ops.gather(out, np.array([299, 3], np.int32), picked)
    np.testing.assert_allclose(picked, (expected + x / 2)[[299, 3]], atol=1e-5)
    with pytest.raises(ValueError, match="out of range"):
        ops.gather(out, np.array([300, 3], np.int32), picked)


def test_a_bias_and_a_norm_of_each_head_in_part_of_a_row(ops, rng):
    rows = rng.standard_normal((300, 100), np.float32)
    bias, weight = rng.standard_normal(60, np.float32), rng.standard_normal(20, np.float32)
    expected, heads = rows.copy(), (rows[:, :60] + bias).reshape(300, 3, 20)
    heads *= weight / np.sqrt((heads**2).mean(axis=2, keepdims=True) + 0.01)
    expected[:, :60] = heads.reshape(300, 60)
    ops.add_bias(bias, rows[:, :60])
    ops.rms_norm(rows[:, :60], weight, 0.01, rows[:, :60])
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    with pytest.raises(ValueError, match="whole runs"):
        ops.rms_norm(rows[:, :50], weight, 0.01, rows[:, :50])
    with pytest.raises(ValueError, match="a bias for each"):
        ops.add_bias(bias, rows)


def test_embed(ops, rng):
    table, values = weights("Q6_K", 70, 256, rng)
    out = np.empty((3, 256), np.float32)
    ops.embed(table, np.array([69, 0, 33], np.int32), 12.0, out)
    np.testing.assert_allclose(out, 12 * values[[69, 0, 33]], rtol=1e-6)
    with pytest.raises(ValueError, match="not in the table"):
        ops.embed(table, np.array([70, 0, 33], np.int32), 1.0, out)


@pytest.mark.parametrize("adjacent", [True, False])
def test_rotate_multiplies_pairs_as_complex_numbers(ops, adjacent, rng):
    x = rng.standard_normal((5, 3, 20), np.float32)
    angles = rng.uniform(0, 7, (5, 6)).astype(np.float32)
    real, imaginary = (np.s_[8::2], np.s_[9::2]) if adjacent else (np.s_[8:14], np.s_[14:])
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)[:, None]
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    ops.rotate(x[..., 8:], np.hstack([np.cos(angles), np.sin(angles)]), adjacent)
    np.testing.assert_allclose(x, expected, atol=1e-6)


def route(ops, logits, bias, **rule):
    plain = {"normalize": False, "scale": 1.0, "groups": 1, "kept_groups": 1, "group_best": 1}
    ids, shares = np.empty((1, 2), np.int32), np.empty((1, 2), np.float32)
    ops.route(np.float32([logits]), np.float32(bias), SimpleNamespace(**plain | rule), ids, shares)
    return ids[0].tolist(), shares[0]


def test_softmax_routing(ops):
    ids, shares = route(ops, np.log([1, 4, 2, 3]) + 200, [0] * 4, scoring="softmax")
    assert ids == [1, 3]
    np.testing.assert_allclose(shares, [0.4, 0.3], rtol=1e-4)


def test_the_best_expert_loses_with_its_group_and_bias_only_chooses(ops):
    scores = np.array([0.9, 0.1, 0.1, 0.6, 0.2, 0.5])
    ids, shares = route(
        ops,
        np.log(scores / (1 - scores)),
        [0, 0, 0, 0, 0.5, 0],
        scoring="sigmoid",
        normalize=True,
        scale=2.0,
        groups=2,
        group_best=2,
    )
    assert ids == [4, 3]
    np.testing.assert_allclose(shares, [0.5, 1.5], rtol=1e-5)


def test_a_recorded_step_reads_its_tensors_anew_and_checks_them(ops):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    rows, out = np.zeros(1, np.int32), np.zeros((1, 2), np.float32)
    ops.run("gather", [], lambda: ops.gather(x, rows, out))
    rows[0] = 2
    ops.run("gather", [], lambda: pytest.fail("recorded twice"))
    assert out.tolist() == [[4, 5]]
    rows[0] = 3
    with pytest.raises(ValueError, match="out of range"):
        ops.run("gather", [], lambda: None)


@pytest.mark.parametrize("exact", [False, True])
def test_gelu(ops, exact):
    x = np.array([*np.linspace(-12, 12, 636), -1e15, 1e15, -90, 90], np.float32).reshape(5, -1)
    expected = torch.nn.functional.gelu(torch.tensor(x), approximate="none" if exact else "tanh")
    ops.gelu(x, exact)
    np.testing.assert_allclose(x, expected, rtol=2e-6, atol=2e-6)
