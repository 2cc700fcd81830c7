"""Work that is cut for a machine with more threads than this one."""

import time

import numpy as np
import pytest

from moeray.kernels.activation import SWIGLU
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.isa import INVARIANT_ISAS
from tests.kernels import test_attention as attention
from tests.kernels.cases import CPUS, error, exact_inputs, weights
from tests.kernels.test_experts import make_experts

THREADS = 192


class Wide(CpuOps):
    """Runs each operation as THREADS would cut it, and notes its jobs' counts of tasks."""

    def __init__(self, isa, invariant=False):
        super().__init__(ThreadPool(CPUS[:1], isa, invariant))
        self.tasks = []
        for name in ("project", "mlp", "attend_grouped", "attend_latent", "attend_sparse"):
            setattr(self, name, self._cut(getattr(self, name)))

    def _cut(self, operation):
        def run(*args):
            program = self.threads.record(lambda: operation(*args))
            self.tasks = [tasks for tasks, _ in self.threads.simulate(program, THREADS)[1]]

        return run


@pytest.fixture
def wide(ops):
    return Wide(ops.threads.isa)


@pytest.mark.parametrize("step", attention.STEPS)
def test_attention_is_right(wide, step, rng):
    attention.test_grouped(wide, step, 14, 2, 96, "bf16", rng)
    attention.test_latent(wide, step, 20, "q8", rng)
    attention.test_chosen(wide, "prefill beside decode", 200, 9, "bf16", rng)


@pytest.mark.parametrize("depth", [250, 4090])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 4), (70, 1)])
def test_drafts_change_no_bit_of_attention(wide, depth, heads, kv_heads, rng):
    attention.test_a_drafted_token_gets_the_bits_that_it_would_alone(
        wide, depth, heads, kv_heads, rng
    )


def test_an_invariant_pool_keeps_its_bits(ops):
    if (isa := ops.threads.isa) not in INVARIANT_ISAS:
        pytest.skip("it rounds by the size of a step")
    few, many = (
        attention.latent_case(each, "decode", 70, np.random.default_rng(1))[0]
        for each in (CpuOps(ThreadPool(CPUS[:1], isa, True)), Wide(isa, True))
    )
    np.testing.assert_array_equal(few, many)


@pytest.mark.parametrize(("heads", "kv_heads"), [(128, 1), (64, 4), (32, 8)])
def test_one_token_at_depth_4k_gives_each_thread_a_task(wide, heads, kv_heads, rng):
    s = attention.Step(wide, [(4095, 1)], 2 * kv_heads * 32, rng)
    queries = rng.standard_normal((1, heads, 32), np.float32)
    wide.attend_grouped(queries, s.cache, s.batch, 0.2, np.empty_like(queries))
    assert wide.tasks[0] == THREADS


@pytest.mark.parametrize("tokens", [1, 5, 16])
@pytest.mark.parametrize("format", ["F32", "Q4_K", "Q8_0", "FP8"])
def test_a_matrix_with_few_rows_is_cut_by_its_columns_too(wide, format, tokens, rng):
    matrix, values = weights(format, 70, 4096 + 256, rng)
    x, out = exact_inputs(rng, tokens, 4096 + 256), np.full((tokens, 70), np.nan, np.float32)
    other, its_values = weights("Q6_K", 32, 4096 + 256, rng)
    wide.project(x, (matrix, out), (other, its_out := np.empty((tokens, 32), np.float32)))
    assert wide.tasks[0] >= 4 * 6 and error(out, x @ values.T) < 5e-3
    assert error(its_out, x @ its_values.T) < 5e-3


@pytest.mark.parametrize("tokens", [1, 7, 500])
def test_a_dense_feed_forward_is_right(ops, wide, tokens, rng):
    [packed], _ = make_experts([["Q4_K", "Q4_K", "Q6_K"]], rng)
    x = rng.standard_normal((tokens, 256), np.float32)
    few, many = np.empty((2, *x.shape), np.float32)
    ops.mlp(x, *packed, SWIGLU, few)
    wide.mlp(x, *packed, SWIGLU, many)
    np.testing.assert_array_equal(few, many)
    assert wide.tasks[-1] == 8 * (6 if tokens == 500 else 1)


def test_no_thread_wakes_more_than_four_at_a_time():
    threads, memory = ThreadPool((CPUS * THREADS)[:THREADS]), np.zeros(THREADS << 20, np.uint8)
    most, everyone = 0, 0
    for _ in range(5):
        time.sleep(0.5)  # in which they fall asleep
        before = np.array(threads.wake_ups())
        threads.read_memory(memory)
        made = threads.wake_ups() - before
        most, everyone = max(most, made.max()), everyone + made.sum()
    assert 4 <= most <= 3 * 4 and everyone > 5 * 12  # one call rouses it three times
