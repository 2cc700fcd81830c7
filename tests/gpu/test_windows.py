"""Windows, compressed rows, their indexer and mixing streams, against the CPU's operations."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moeray.kernels import kv
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.ops import (
    PAGE_TOKENS,
    Batch,
    Blocks,
    CompressedRows,
    SlidingWindow,
    StreamWeighing,
    pages_for,
)
from moeray.workers.models.mixers.mixer import ring_array
from tests.gpu.reference import BFLOAT16, EXACT, assert_near
from tests.gpu.rig import CPUS
from tests.kernels.recurrent import SLOTS, check_steps, normal, placed, poisoned

KV_DTYPES = pytest.mark.parametrize("kv_dtype", ["bf16", "q8"])
SPLITS = pytest.mark.parametrize("programs", [1, 512], ids=["whole", "split"])


@pytest.fixture(scope="module")
def cpu():
    return CpuOps(ThreadPool(CPUS[:1]))


@pytest.fixture
def compare(ops, cpu):
    """Runs a function of `Ops` on both devices. Without a limit, its results must be equal."""

    def compare(work, limit=None):
        for found, expected in zip(work(ops), work(cpu), strict=True):
            if limit is None:
                np.testing.assert_array_equal(ops.read(found), expected)
            else:
                assert_near(found, torch.from_numpy(expected), limit)

    return compare


def ring(ops, reach, dims):
    rows = ring_array(reach, dims).rows
    return poisoned(ops, rows * dims).reshape(SLOTS, rows, dims)


def batch_of(ops, positions, owners=0):
    """Each sequence has the slot of its number, and shuffled pages."""
    positions, owners = np.broadcast_arrays(np.array(positions), owners)
    shape = owners.max() + 1, pages_for(positions.max() + 1)
    table = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    fields = positions, owners, table, owners, np.full(len(owners), -1)
    return Batch(*(placed(ops, each.astype(np.int32)) for each in fields))


def cache_of(ops, batch, group, dims, kv_dtype):
    """Whole numbers, which both types hold exactly. The first of each 32 is 127."""
    pages = int(batch.page_table.max()) + 1
    values = normal(1, pages, max(PAGE_TOKENS // group, 1), dims).round()
    values[..., ::32] = 127
    width = dims if kv_dtype == "bf16" else kv.row_bytes(dims, "q8")
    rows = np.empty((*values.shape[:2], width), np.uint16 if kv_dtype == "bf16" else np.uint8)
    kv.write_values(values, rows)
    cache = ops.zeros(rows.shape, "bfloat16" if kv_dtype == "bf16" else "uint8")
    ops.write(rows, cache)
    return cache


def queries_of(ops, seed, *shape):
    """Whole numbers that ignore the 127s, so scores are exact and often equal."""
    values = normal(seed, *shape).round()
    values[..., ::32] = 0
    return placed(ops, values)


class Stepped:
    """For `check_steps`, which then expects what the CPU gives in one step."""

    def __init__(self, ops, cpu, *form):
        self.ops, self._cpu, self.form = ops, cpu, form
        self.ring = ring(ops, self.reach, self.row)

    def expected(self, x):
        whole = type(self)(self._cpu, None, *self.form)
        return whole.run(x.copy(), batch_of(self._cpu, range(len(x))))


class Window(Stepped):
    """Four query heads, and two of keys and of values."""

    row, width, reach = 128, 256, property(lambda self: self.form[0] - 1)

    def run(self, x, batch):
        ops, queries = self.ops, x[:, :128].reshape(-1, 4, 32)
        batch = replace(batch, owners=0 * batch.slots, page_table=ops.zeros((1, 2), "int32"))
        window, sinks = SlidingWindow(x[:, 128:], self.ring, *self.form), normal(0, 4) + 2
        ops.attend_window(queries, window, batch, placed(ops, sinks), 0.2, queries)
        ops.remember(window.rows, self.reach, self.ring, batch)
        return x[:, :128]


class Compressor(Stepped):
    """Its form is a group's tokens, and how many groups a row takes in."""

    row = width = property(lambda self: 2 * 32 * self.form[1])
    reach = property(lambda self: self.form[0] * self.form[1] - 1)

    def run(self, x, batch):
        biases, out = normal(0, self.form[0], self.row // 2), np.ones((len(x), 32), np.float32)
        biases, out = placed(self.ops, biases), placed(self.ops, out)
        self.ops.compress(x, biases, self.ring, batch, out)
        return out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "form", "length", "within"),
    [
        (Window, (20, 1), 72, 0.03),
        (Compressor, (4, 2), 72, EXACT),
        (Compressor, (128, 1), 130, EXACT),
    ],
    ids=["window", "overlapping groups", "groups of two pages"],
)
def test_steps_leave_no_trace_of_what_is_taken_back(ops, cpu, kind, form, length, within):
    check_steps(kind(ops, cpu, *form), 0, length, sizes=(9, 16, 17, 40), within=within)


@pytest.mark.parametrize("reach", [7, 70])
def test_a_snapshot_has_the_cpus_bits(compare, reach):
    def work(ops):
        batch, rows = batch_of(ops, range(66)), ring(ops, reach, 32)
        batch.snapshots[63] = 3
        ops.remember(placed(ops, normal(0, 66, 32)), reach, rows, batch)
        return [rows]

    compare(work)


@pytest.mark.parametrize(
    ("group", "top", "dims", "kv_dtype", "programs"),
    [
        (1, 70, 96, "q8", 512),
        (2, 40, 64, "bf16", 1),
        (4, 70, 512, "bf16", 512),
        (4, 0, 512, "q8", 1),
        (128, 0, 64, "bf16", 512),
        (128, 0, 64, "q8", 1),
    ],
)
def test_compressed_rows_join_the_windows_softmax(
    compare, group, top, dims, kv_dtype, programs, monkeypatch
):
    monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", programs)
    positions, random = [0, 126, 127, 400], np.random.default_rng(0)
    picks = [[*random.permutation((p + 1) // group), *[-1] * top][:top] for p in positions]

    def work(ops):
        batch, x = batch_of(ops, positions, [0, 1, 1, 2]), queries_of(ops, 2, 4, 20, dims)
        kept = placed(ops, normal(3, 3, ring_array(69, dims).rows, dims))
        window = SlidingWindow(placed(ops, normal(4, 4, dims)), kept, 70)
        chosen = placed(ops, np.array(picks, np.int32)) if top else None
        older = CompressedRows(cache_of(ops, batch, group, dims, kv_dtype), group, chosen)
        ops.attend_window(x, window, batch, placed(ops, normal(5, 20) + 3), dims**-0.5, x, older)
        return [x, x[:, :, 1:32]]  # the 127s would hide an error in the others

    compare(work, 2 * BFLOAT16)


@SPLITS
def test_a_sink_counts_once(compare, programs, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", programs)

    def work(ops):
        batch, out = batch_of(ops, [0, 150], [0, 1]), ops.zeros((2, 4, 64))
        x, cache = queries_of(ops, 2, 2, 4, 64), cache_of(ops, batch, 1, 256, "bf16")
        ops.attend_grouped(x, cache, batch, 0.125, out, placed(ops, normal(3, 4) + 5))
        return [out]

    compare(work, 2 * BFLOAT16)


@pytest.mark.parametrize(("group", "kv_dtype", "splits"), [(1, "q8", 2), (4, "bf16", 1)])
def test_rows_are_chosen_among_all_or_among_blocks(compare, group, kv_dtype, splits, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.indexer.SPLITS", splits)
    monkeypatch.setattr("moeray.kernels.gpu.indexer.PROGRAMS", 10)

    def work(ops):
        batch = batch_of(ops, [2, 43, 319, 320, 1202], [0, 1, 2, 2, 3])
        first, second = queries_of(ops, 2, 2, 5, 8, 64)
        rest = (
            placed(ops, normal(3, 5, 8).round()),
            cache_of(ops, batch, group, 64, kv_dtype),
            batch,
        )
        rows, among = ops.zeros((2, 5, 20), "int32"), Blocks(ops.zeros((5, 9), "int32"), 8)
        ops.choose_rows(first, *rest, rows[0])
        ops.choose_blocks(first, *rest, among)
        ops.choose_rows(second, *rest, rows[1], among)
        return rows, among.chosen

    compare(work)


@pytest.mark.parametrize(("count", "weights"), [(4, 24), (3, 15), (4, 4)])
def test_streams_are_weighed_read_and_mixed(compare, count, weights):
    def work(ops):
        residual = placed(ops, 3 * normal(0, 2, count * 1056 + 16))
        streams, out = residual[:, :-16].reshape(2, count, -1), ops.zeros((2, 1056))
        how = StreamWeighing(*placed(ops, normal(1, 2, weights)), 3, 1e-3, 0.1)
        found = ops.zeros((2, 24))[:, :weights]
        ops.weigh_streams(streams, placed(ops, normal(2, 2, 6, 32)), how, found)
        ops.read_streams(streams, found[:, :count], found[:, 2 * count :], out)
        return found, out, residual

    compare(work, EXACT)
