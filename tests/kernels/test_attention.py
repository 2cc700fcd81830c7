import numpy as np
import pytest

from moeray.kernels import kv
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.isa import INVARIANT_ISAS
from moeray.kernels.matrix import pack
from moeray.kernels.ops import PAGE_TOKENS, Batch, LatentMatrices
from tests.kernels.cases import CPUS, bf16, error

# Each sequence's (cached, new) tokens.
STEPS = {
    "first token": [(0, 1)],
    "decode": [(63, 1), (64, 1), (700, 1)],
    "short chunks": [(130, 37), (5, 3)],
    "prefill beside decode": [(200, 1), (70, 260), (9, 1), (0, 150)],
}


def limit(ops):
    """AMX rounds the values' weights to bfloat16, and vectors round to 16-bit integers."""
    return 2e-5 if ops.threads.isa == "portable" else 1e-2 if "amx" in ops.threads.isa else 2e-3


class Step:
    """Sequences in shuffled pages. Whatever they have not written holds NaN."""

    def __init__(self, ops, lengths, dims, rng, dtype="bf16"):
        width = max(sum(pair) for pair in lengths) // PAGE_TOKENS + 1
        self.table = rng.permutation(len(lengths) * width).astype(np.int32).reshape(-1, width)
        shape = self.table.size, PAGE_TOKENS, kv.row_bytes(dims, dtype)
        self.cache = np.full(shape, 0xFF, np.uint8).view(np.uint16 if dtype == "bf16" else np.uint8)
        rows = [rng.standard_normal((sum(pair), dims), np.float32) for pair in lengths]
        self.whole = self._batch([(0, len(r)) for r in rows])
        ops.store(np.concatenate(rows), self.whole, self.cache)
        self.given = rows
        self.stored = [
            self.cache[pages].reshape(-1, self.cache.shape[2])[: len(r)]
            for pages, r in zip(self.table, rows, strict=True)
        ]
        # An 8-bit value is rounded to bfloat16 when it is read, with ties away from zero.
        widened = (kv.read_values(r) * np.float32(1 + 2**-22) for r in self.stored)
        self.rows = [bf16(r) for r in (rows if dtype == "bf16" else widened)]
        self.batch = self._batch(lengths)
        self.tokens = len(self.batch.owners)

    def _batch(self, lengths):
        positions = np.concatenate([np.arange(old, old + new) for old, new in lengths])
        owners = np.repeat(np.arange(len(lengths)), [new for _, new in lengths])
        return Batch(positions.astype(np.int32), owners.astype(np.int32), self.table)

    def parts(self, size):
        for rows in (slice(at, at + size) for at in range(0, self.tokens, size)):
            yield rows, Batch(self.batch.positions[rows], self.batch.owners[rows], self.table)

    def reference(self, queries, keys_and_values, scale, chosen=None):
        outs = []
        for owner, rows in enumerate(self.rows):
            mine = self.batch.owners == owner
            keys, values = keys_and_values(rows)
            scores = queries[mine].transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * scale
            scores[:, np.arange(len(rows)) > self.batch.positions[mine, None]] = -np.inf
            if chosen is not None:
                scores[:, ~np.array([np.isin(range(len(rows)), c) for c in chosen[mine]])] = -np.inf
            shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
            shares /= shares.sum(axis=-1, keepdims=True)
            outs.append((shares @ values.transpose(1, 0, 2)).transpose(1, 0, 2))
        return np.concatenate(outs)


@pytest.mark.parametrize("dtype", ["bf16", "q8"])
def test_the_host_rounds_rows_as_the_kernels_do(ops, dtype, rng):
    s = Step(ops, [(0, 300)], 96, rng, dtype)
    (given,), (stored,) = s.given, s.stored
    by_host = np.zeros_like(stored)
    kv.write_values(given, by_host)
    np.testing.assert_array_equal(by_host, stored)
    largest = np.abs(given).reshape(300, 3, 32).max(axis=-1).repeat(32, axis=1)
    assert np.all(np.abs(kv.read_values(stored) - given) <= largest / 250)


@pytest.mark.parametrize("value", [0, 1e-42, 3e38, np.inf, np.nan])
def test_an_8_bit_cache_hides_no_overflow_and_makes_none(ops, value, rng):
    s = Step(ops, [(0, 1)], 64, rng, "q8")
    ops.store(np.float32([[value, 0] * 32]), s.batch, s.cache)
    assert np.isfinite(kv.read_values(s.cache[0, 0])).all() == np.isfinite(value)


@pytest.mark.parametrize("dtype", ["bf16", "q8"])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("heads", "kv_heads", "dims"), [(14, 2, 96), (12, 1, 128), (3, 3, 32)])
def test_grouped(ops, step, heads, kv_heads, dims, dtype, rng):
    s = Step(ops, STEPS[step], 2 * kv_heads * dims, rng, dtype)
    queries = bf16(rng.standard_normal((s.tokens, heads, dims))).astype(np.float32)
    out = np.full_like(queries, np.nan)
    ops.attend_grouped(queries, s.cache, s.batch, 0.4, out)

    def split(rows):
        return rows.reshape(-1, 2, kv_heads, dims).repeat(heads // kv_heads, 2).swapaxes(0, 1)

    assert error(out, s.reference(queries, split, 0.4)) < limit(ops)


@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e9])
@pytest.mark.parametrize("spread", [1, 64])
def test_equal_vectors_give_the_largest_sums_and_overflow_nothing(ops, size, spread, rng):
    s = Step(ops, [(200, 1)], 128, rng)
    row = bf16(np.float32(-size) * (np.arange(64) < spread)).astype(np.float32)
    s.cache[:] = np.tile(row.view(np.uint32) >> 16, 2)
    queries = np.tile(row, (1, 12, 1))  # enough heads for the 16-bit form
    out = np.full_like(queries, np.nan)
    ops.attend_grouped(queries, s.cache, s.batch, 1 / max(size, 1) ** 2, out)
    assert error(out, queries) < limit(ops)


def latent_case(ops, step, heads, rng, dtype="bf16", top=None, size=None):
    """With `top`, a token sees that many random positions. `size` tokens are done at a time."""
    rank, nope, rope, value = 128, 32, 32, 64
    s = Step(ops, STEPS[step], rank + rope + (64 if top else 0), rng, dtype)
    up = bf16(rng.standard_normal((heads, nope + value, rank)) / rank**0.5).astype(np.float32)

    def packed(values, to="F32"):
        rows = np.ascontiguousarray(values).reshape(-1, values.shape[-1])
        return pack("F32", rows.view(np.uint8), rows.shape[1], to=to)

    def expand(rows):
        both = (up @ rows[:, :rank].T).transpose(2, 0, 1)
        turned = np.broadcast_to(rows[:, None, rank : rank + rope], (len(rows), heads, rope))
        return np.concatenate([both[..., :nope], turned], axis=-1), both[..., nope:]

    matrices = LatentMatrices(
        heads, packed(up[:, :nope].swapaxes(1, 2)), packed(up[:, nope:]), packed(up, "BF16")
    )
    queries = rng.standard_normal((s.tokens, heads, nope + rope), np.float32)
    out = np.full((s.tokens, heads, value), np.nan, np.float32)
    if not top:
        ops.attend_latent(queries, matrices, s.cache, s.batch, 0.25, out)
        return out, s.reference(queries, expand, 0.25)
    chosen = np.full((s.tokens, top), -1, np.int32)
    for row, position in zip(chosen, s.batch.positions, strict=True):
        row[: position + 1] = np.sort(rng.permutation(position + 1)[:top])
    for rows, batch in s.parts(size or s.tokens):
        ops.attend_sparse(queries[rows], matrices, s.cache, batch, chosen[rows], 1, 0.25, out[rows])
    return out, s.reference(queries, expand, 0.25, chosen)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", [1, 20])
@pytest.mark.parametrize("dtype", ["bf16", "q8"])
def test_latent(ops, step, heads, dtype, rng):
    absorbed = step in ("first token", "decode")  # expanded keys are rounded to bfloat16
    assert error(*latent_case(ops, step, heads, rng, dtype)) < (limit(ops) if absorbed else 3e-2)


# Prefill gathers 3 or 70 keys, and masks all but 200.
@pytest.mark.parametrize("top", [3, 70, 200])
@pytest.mark.parametrize("step", ["decode", "short chunks", "prefill beside decode"])
@pytest.mark.parametrize(("heads", "dtype"), [(1, "bf16"), (9, "q8")])
def test_chosen(ops, step, top, heads, dtype, rng):
    absorbed = step == "decode" or top == 3
    found = error(*latent_case(ops, step, heads, rng, dtype, top))
    assert found < (limit(ops) if absorbed else 3e-2)


def test_an_invariant_pool_attends_to_chosen_positions_alike_in_any_step(ops):
    if ops.threads.isa not in INVARIANT_ISAS:
        pytest.skip("it rounds by the size of a step")
    ops = CpuOps(ThreadPool(ops.threads.cpus, ops.threads.isa, invariant=True))
    whole, *others = (
        latent_case(ops, "prefill beside decode", 2, np.random.default_rng(1), "bf16", 200, size)[0]
        for size in (None, 1, 13)
    )
    np.testing.assert_array_equal(others, [whole, whole])


def test_the_thread_count_changes_nothing(ops):
    one, five = (
        latent_case(
            CpuOps(ThreadPool((CPUS * 5)[:threads], ops.threads.isa)),
            "prefill beside decode",
            2,
            np.random.default_rng(1),
        )[0]
        for threads in (1, 5)
    )
    np.testing.assert_array_equal(one, five)


# 40 heads take more than one wave of tiles, and the last depth wraps around the splits.
@pytest.mark.parametrize(("depth", "heads"), [(0, 2), (480, 2), (480, 40), (8150, 2)])
def test_an_invariant_pool_gives_a_token_the_same_bits_in_any_step(ops, depth, heads, rng):
    kv_heads = 2
    if ops.threads.isa not in INVARIANT_ISAS:
        pytest.skip("it rounds by the size of a step")
    ops = CpuOps(ThreadPool(ops.threads.cpus, ops.threads.isa, invariant=True))
    s = Step(ops, [(depth, 70), (3, 40)], 64 * kv_heads, rng)
    queries = rng.standard_normal((s.tokens, heads, 32), np.float32)

    def attend(size):
        out = np.full_like(queries, np.nan)
        for rows, batch in s.parts(size):
            ops.attend_grouped(queries[rows], s.cache, batch, 0.4, out[rows])
        return out

    def split(rows):
        return rows.reshape(-1, 2, kv_heads, 32).repeat(heads // kv_heads, 2).swapaxes(0, 1)

    whole = attend(s.tokens)
    assert error(whole, s.reference(queries, split, 0.4)) < limit(ops)
    for size in (1, 13):
        np.testing.assert_array_equal(attend(size), whole)


@pytest.mark.parametrize("depth", [0, 250, 4090])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 4), (16, 2), (70, 1)])
def test_a_drafted_token_gets_the_bits_that_it_would_alone(ops, depth, heads, kv_heads, rng):
    s = Step(ops, [(depth, 13), (130, 3)], 64 * kv_heads, rng)
    queries = rng.standard_normal((s.tokens, heads, 32), np.float32)
    outs = np.full((3, *queries.shape), np.nan, np.float32)
    for size, out in zip((1, 5, 16), outs, strict=True):
        for rows, batch in s.parts(size):
            ops.attend_grouped(queries[rows], s.cache, batch, 0.4, out[rows])
    assert np.isfinite(outs).all()
    np.testing.assert_array_equal(outs[1:], [outs[0]] * 2)


def test_pages_and_positions_are_checked(ops, rng):
    s = Step(ops, [(70, 2)], 64, rng)
    queries = np.zeros((2, 1, 32), np.float32)
    positions, owners, table = s.batch.positions, s.batch.owners, s.table
    for message, batch in {
        "outside the cache": Batch(positions, owners, table + 1),
        "beyond the page table": Batch(positions + 64, owners, table),
        "no row of pages": Batch(positions, owners + 1, table),
        "count up": Batch(positions[::-1].copy(), owners, table),
    }.items():
        with pytest.raises(ValueError, match=message):
            ops.attend_grouped(queries, s.cache, batch, 1.0, queries.copy())
        with pytest.raises(ValueError, match=message):
            ops.store(np.zeros((2, 64), np.float32), batch, s.cache)


@pytest.mark.parametrize(("tokens", "length"), [(1, 1), (4, 70), (300, 129), (70, 2500)])
def test_attention_over_all_rows(ops, rng, tokens, length):
    heads, dims = 3, 96
    rows = bf16(rng.standard_normal((length, 2, heads, dims), np.float32))
    cache = np.full((length // PAGE_TOKENS + 2, PAGE_TOKENS, rows[0].size), 0xFFFF, np.uint16)
    written = cache.reshape(-1, rows[0].size)[:length]
    kv.write_values(rows.reshape(length, -1).astype(np.float32), written)
    queries = rng.standard_normal((tokens, heads, dims), np.float32)
    ops.attend_all(queries, cache, length, 0.2, out := np.empty_like(queries))
    weights = np.exp(0.2 * np.einsum("thd,khd->thk", queries, rows[:, 0], dtype=np.float64))
    expected = np.einsum("thk,khd->thd", weights / weights.sum(2, keepdims=True), rows[:, 1])
    assert error(out, expected) < limit(ops)
    with pytest.raises(ValueError, match="that many rows"):
        ops.attend_all(queries, cache[:0], length, 0.2, out)
