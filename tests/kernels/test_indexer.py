import numpy as np
import pytest

from moeray.kernels.matrix import pack
from moeray.kernels.ops import PAGE_TOKENS, LatentMatrices
from tests.kernels.cases import bf16, error
from tests.kernels.test_attention import STEPS, Step, limit


def choose(ops, s, queries, weights, top, size=None):
    chosen = np.full((s.tokens, top), -7, np.int32)
    for rows, batch in s.parts(size or s.tokens):
        ops.choose(queries[rows], weights[rows], s.cache, batch, chosen[rows])
    return chosen


def best(s, queries, weights, top):
    chosen = np.full((s.tokens, top), -1)
    for t, (owner, position) in enumerate(zip(s.batch.owners, s.batch.positions, strict=True)):
        keys = s.rows[owner][: position + 1, -queries.shape[2] :]
        scores = np.maximum(keys @ queries[t].T, 0) @ weights[t]
        chosen[t, : position + 1] = np.sort(np.argsort(-scores, kind="stable")[:top])
    return chosen


def random_queries(s, heads, dims, rng):
    """With gaps between heads and between tokens."""
    values = rng.standard_normal((s.tokens, heads + 1, dims + 32), np.float32)
    return values[:, :heads, :dims], values[:, heads, :heads]


def test_layer_norm(ops, rng):
    x = rng.standard_normal((300, 101), np.float32) + 3
    weight, bias = rng.standard_normal((2, 101), np.float32)
    centred = x - x.mean(axis=1, keepdims=True)
    expected = centred / np.sqrt(x.var(axis=1, keepdims=True) + 0.01) * weight + bias
    ops.layer_norm(x, weight, bias, 0.01, x)
    np.testing.assert_allclose(x, expected, atol=2e-5)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("heads", "dims", "top", "dtype"),
    [(9, 32, 64, "bf16"), (19, 96, 1, "bf16"), (19, 96, 75, "q8"), (32, 256, 130, "bf16")],
)
def test_the_best_positions_are_chosen(ops, step, heads, dims, top, dtype, rng):
    s = Step(ops, STEPS[step], 64 + dims, rng, dtype)
    case = s, *random_queries(s, heads, dims, rng), top
    np.testing.assert_array_equal(choose(ops, *case), best(*case))


def test_real_shapes_at_depth_in_any_step(ops, rng):
    s = Step(ops, [(12_000, 3), (2046, 4)], 128, rng)
    case = s, *random_queries(s, 64, 128, rng), 2048
    expected = best(*case)
    for size in (1, None):
        np.testing.assert_array_equal(choose(ops, *case, size), expected)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("group", "top"), [(4, 12), (16, 3)])
def test_whole_groups_are_chosen_and_attended_with_the_unfinished_one(ops, step, group, top, rng):
    s = Step(ops, STEPS[step], 2 * 2 * 64, rng)
    keys = [bf16(rng.standard_normal((len(rows), 32))).astype(np.float32) for rows in s.rows]
    index = np.full((len(s.cache), PAGE_TOKENS // group, 32), 0xFFFF, np.uint16)
    ops.store(np.concatenate(keys), s.whole, index)
    index_queries, _ = random_queries(s, 9, 32, rng)
    chosen = np.full((s.tokens, (top + 1) * group - 1), -7, np.int32)
    ops.choose(index_queries, None, index, s.batch, chosen)
    for t, (owner, position) in enumerate(zip(s.batch.owners, s.batch.positions, strict=True)):
        whole = keys[owner][group - 1 : position + 1 : group]
        scores = np.maximum(whole @ index_queries[t].T, 0).sum(axis=1)
        groups = {*np.argsort(-scores, kind="stable")[:top], len(whole)}
        expected = [at for at in range(position + 1) if at // group in groups]
        assert chosen[t].tolist() == expected + [-1] * (len(chosen[t]) - len(expected))

    queries = rng.standard_normal((s.tokens, 6, 64), np.float32)
    ops.attend_groups(
        queries, s.cache, s.batch, chosen, group, 0.125, out := np.zeros_like(queries)
    )

    def keys_and_values(rows):
        return np.split(rows.reshape(-1, 4, 64).repeat(3, axis=1), 2, axis=1)

    assert error(out, s.reference(queries, keys_and_values, 0.125, chosen)) < limit(ops)


@pytest.mark.parametrize("period", [1, 4])
def test_equal_keys_go_by_position_even_if_they_mislead_the_sample(ops, period, rng):
    """Every fourth key is sampled, so with a period of 4 the good ones seem to be plenty."""
    s = Step(ops, [(8200, 1)], 32, rng)
    keys = np.ones((8201, 32), np.float32)
    keys[5000::period][:500] = 2
    ops.store(keys, s.whole, s.cache)
    s.rows = [keys]
    case = s, np.ones((1, 2, 32), np.float32), np.ones((1, 2), np.float32), 600
    np.testing.assert_array_equal(choose(ops, *case), best(*case))


@pytest.mark.parametrize("value", [0, 1e-42, 3e38, np.inf, np.nan])
def test_any_values_give_distinct_positions_that_the_token_can_see(ops, value, rng):
    s = Step(ops, [(300, 2)], 64, rng)
    queries, weights = random_queries(s, 4, 64, rng)
    queries[0] = s.given[0][::3] = value
    ops.store(s.given[0], s.whole, s.cache)
    for row, position in zip(choose(ops, s, queries, weights, 50), (300, 301), strict=True):
        assert np.all(np.diff([-1, *row, position + 1]) > 0)


def test_shapes_and_choices_are_checked(ops, rng):
    s = Step(ops, [(70, 1)], 64, rng)
    with pytest.raises(ValueError, match="fits a cached row"):
        choose(ops, s, *random_queries(s, 2, 96, rng), 8)
    queries, weights = random_queries(s, 1, 64, rng)
    with pytest.raises(ValueError, match="weights must be"):
        choose(ops, s, queries, weights[:, :0], 8)
    square = pack("F32", np.zeros((32, 128), np.uint8), 32)
    up = LatentMatrices(1, square, square, pack("BF16", np.zeros((64, 64), np.uint8), 32))
    for unseen in (-1, 71):
        with pytest.raises(ValueError, match="cannot see"):
            chosen, out = np.int32([[3, unseen]]), np.zeros((1, 1, 32), np.float32)
            ops.attend_sparse(queries, up, s.cache, s.batch, chosen, 1, 1.0, out)
