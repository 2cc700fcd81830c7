"""Sliding windows, compressed rows and their indexer, against their equations in float64."""

import numpy as np
import pytest

from moeray.kernels.ops import Batch, Blocks, CompressedRows, SlidingWindow
from moeray.workers.models.mixers.mixer import ring_array
from tests.kernels.cases import bf16, error
from tests.kernels.recurrent import SLOTS, check_steps, normal, poisoned
from tests.kernels.test_attention import limit


def ring(ops, reach, dims):
    rows = ring_array(reach, dims).rows
    return poisoned(ops, rows * dims).reshape(SLOTS, rows, dims)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def attended(queries, keys, values, sinks):
    """One token's heads. Keys and values are [rows, key heads, dims]."""
    keys, values = (x.repeat(len(queries) // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("hd,khd->kh", queries.astype(np.float64), keys) * 0.2
    return np.einsum("kh,khd->hd", softmax(np.vstack([scores, sinks]), 0)[:-1], values)


class Window:
    def __init__(self, ops, size, first):
        self.ops, self.width, self._form = ops, (4 + 2 * 2) * 32, (size, first)
        self._ring, self._sinks = ring(ops, size - 1, 128), normal(0, 4) + 2

    def run(self, x, batch):
        queries, window = (
            x[:, :128].reshape(-1, 4, 32),
            SlidingWindow(x[:, 128:], self._ring, *self._form),
        )
        batch = Batch(
            batch.positions, batch.slots, np.zeros((1, 1), np.int32), batch.slots, batch.snapshots
        )
        self.ops.attend_window(queries, window, batch, self._sinks, 0.2, queries)
        self.ops.remember(window.rows, window.size - 1, self._ring, batch)
        return x[:, :128]

    def expected(self, x):
        (size, first), rows = self._form, bf16(x[:, 128:]).reshape(-1, 2, 2, 32)
        seen = (rows[max(t + 1 - size, min(first, t)) : t + 1] for t in range(len(x)))
        pairs = zip(x[:, :128].reshape(-1, 4, 32), seen, strict=True)
        return np.array([attended(q, r[:, 0], r[:, 1], self._sinks).ravel() for q, r in pairs])


@pytest.mark.parametrize(("size", "first"), [(128, 0), (70, 1), (9, 0), (1, 0)])
def test_a_window_gives_the_same_bits_in_any_steps(ops, size, first):
    results = [check_steps(Window(ops, size, first), s, 300, within=4 * limit(ops)) for s in (0, 1)]
    assert "amx" in ops.threads.isa or np.array_equal(*results)


class Compressor:
    def __init__(self, ops, group, overlaps):
        self.ops, self._group, self._halves = ops, group, 1 + overlaps
        self.width, self._biases = 2 * 64 * self._halves, normal(0, group, 64 * self._halves)
        self._history = ring(ops, group * self._halves - 1, self.width)

    def run(self, x, batch):
        self.ops.compress(x, self._biases, self._history, batch, out := np.ones((len(x), 64), "f"))
        return out

    def expected(self, x):
        group, out = self._group, np.zeros((len(x), 64))
        values, gates = np.split(x.astype(np.float64), 2, axis=1)
        both = np.stack([values, gates + np.resize(self._biases, gates.shape)])
        for stop in range(group, len(x) + 1, group):
            own = both[:, stop - group : stop, -64:]
            if self._halves == 2:
                own = np.hstack([own, both[:, max(stop - 2 * group, 0) : stop - group, :64]])
            out[stop - 1] = (own[0] * softmax(own[1], 0)).sum(0)
        return out


@pytest.mark.parametrize(("group", "overlaps"), [(2, False), (4, True), (128, False)])
def test_compressing_gives_the_same_bits_in_any_steps(ops, group, overlaps):
    assert np.array_equal(*(check_steps(Compressor(ops, group, overlaps), s, 300) for s in (0, 1)))


def sequence(ops, length, group, dims):
    """Its batch, its cache in shuffled pages, and the rows that stand for its groups."""
    positions, rows = np.arange(length, dtype=np.int32), normal(1, length, dims)
    table = np.random.default_rng(0).permutation(-(-length // 64)).astype(np.int32)[None]
    batch = Batch(positions, 0 * positions, table, 0 * positions, 0 * positions - 1)
    cache = np.full((table.size, max(64 // group, 1), dims), 0xFFFF, np.uint16)
    ops.store(rows, batch, cache)
    return batch, cache, bf16(rows[group - 1 :: group])


@pytest.mark.parametrize(("group", "top"), [(1, 70), (4, 70), (4, 0), (128, 0)])
def test_compressed_rows_join_the_windows_softmax(ops, group, top):
    batch, cache, older = sequence(ops, 400, group, 64)
    queries, rows, sinks = normal(2, 400, 16, 64), normal(3, 400, 64), normal(4, 16) + 3
    picks = [
        np.random.default_rng(t).permutation((t + 1) // group)[: top or None] for t in range(400)
    ]
    chosen = np.array([[*p, *[-1] * (top - len(p))] for p in picks], np.int32) if top else None
    window, out = SlidingWindow(rows, ring(ops, 99, 64), 100), np.empty_like(queries)
    ops.attend_window(queries, window, batch, sinks, 0.2, out, CompressedRows(cache, group, chosen))
    seen = (np.vstack([bf16(rows[max(t - 99, 0) : t + 1]), older[p]]) for t, p in enumerate(picks))
    expected = [
        attended(q, r[:, None], r[:, None], sinks) for q, r in zip(queries, seen, strict=True)
    ]
    assert error(out, np.array(expected)) < limit(ops)


def test_a_row_that_a_token_cannot_see_is_refused(ops):
    batch, cache, _ = sequence(ops, 8, 4, 32)
    x, chosen = normal(0, 8, 1, 32), np.ones((8, 1), np.int32)
    window = SlidingWindow(x[:, 0], ring(ops, 3, 32), 4)
    with pytest.raises(ValueError, match="cannot see"):
        ops.attend_window(x, window, batch, x[0, 0, :1], 1.0, x, CompressedRows(cache, 4, chosen))


def best(scores, count):
    found = np.sort(np.argsort(-scores, kind="stable")[:count])
    return [*found[np.isfinite(scores[found]) | (scores[found] > 0)], *[-1] * count][:count]


@pytest.mark.parametrize(("group", "blocks"), [(1, 40), (2, 5)])
def test_rows_are_chosen_among_all_or_among_blocks(ops, group, blocks):
    batch, cache, keys = sequence(ops, 700, group, 64)
    queries, weights = normal(2, 2, 700, 8, 64), normal(3, 700, 8)
    scores = np.einsum("ithk,th->itk", np.maximum(queries @ keys.T.astype(np.float64), 0), weights)
    rows, among = np.zeros((2, 700, 20), np.int32), Blocks(np.zeros((700, blocks), np.int32), 8)
    ops.choose_rows(queries[0], weights, cache, batch, rows[0])
    ops.choose_blocks(queries[0], weights, cache, batch, among)
    ops.choose_rows(queries[1], weights, cache, batch, rows[1], among)
    for t in range(group - 1, 700):
        first, second = scores[:, t, : (t + 1) // group]
        by_block = np.maximum.reduceat(first, np.arange(0, len(first), 8))
        by_block[-1] = np.inf
        assert rows[0, t].tolist() == best(first, 20)
        assert among.chosen[t].tolist() == best(by_block, blocks)
        allowed = np.isin(np.arange(len(second)) // 8, among.chosen[t])
        assert rows[1, t].tolist() == best(np.where(allowed, second, -np.inf), 20)
