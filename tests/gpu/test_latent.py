"""MLA in each of its forms, and the indexer, against plain torch."""

import pytest
import torch

from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.stack import LatentStacks, Stack
from moeray.kernels.ops import PAGE_TOKENS
from tests.gpu.reference import BFLOAT16, as_cache, assert_near, paged_batch, unwritten
from tests.gpu.test_products import packed

HEADS, RANK, NOPE, ROPE, DIMS, INDEX_DIMS = 2, 64, 96, 32, 32, 64
SCALE = 0.3
KV_DTYPES = pytest.mark.parametrize("kv_dtype", ["bf16", "q8"])


class Problem:
    """Each row ends in an index key."""

    def __init__(self, lengths, kv_dtype, device, random, rope=ROPE):
        self.rope = rope
        pages = sum(-(-total // PAGE_TOKENS) for _, total in lengths)
        self.batch = paged_batch(lengths, device, pages)
        rows = random(pages, PAGE_TOKENS, RANK + rope + INDEX_DIMS)
        self.cache, self.values = as_cache(rows, kv_dtype)
        self.queries = random(len(self.batch.owners), HEADS, NOPE + rope)
        self.out = unwritten(device, len(self.queries), HEADS, DIMS)
        absorb, self.to_keys = packed("Q8_0", HEADS * RANK, NOPE)
        value, self.to_values = packed("Q4_0", HEADS * DIMS, RANK, seed=1)
        self.up = LatentStacks(*(Stack.upload(m, device, HEADS) for m in (absorb, value)))

    def rows_seen(self):
        for owner, position in zip(self.batch.owners, self.batch.positions, strict=True):
            pages = self.batch.page_table[owner, : position // PAGE_TOKENS + 1]
            yield self.values[pages].flatten(0, 1)[: position + 1].cpu().double()

    def check(self, chosen=None):
        expected = []
        for token, rows in enumerate(self.rows_seen()):
            if chosen is not None:
                rows = rows[chosen[token, : len(rows)].cpu()]
            latents, turned, _ = rows.split([RANK, self.rope, INDEX_DIMS], 1)
            query, rotated = self.queries[token].cpu().double().split([NOPE, self.rope], 1)
            keys = latents @ self.to_keys.view(HEADS, RANK, NOPE)
            values = latents @ self.to_values.view(HEADS, DIMS, RANK).mT
            scores = (keys @ query[..., None])[..., 0] + rotated @ turned.T
            expected.append(torch.einsum("hk,hkd->hd", (scores * SCALE).softmax(1), values))
        assert_near(self.out.flatten(1), torch.stack(expected).flatten(1), 4 * BFLOAT16)


@KV_DTYPES
@pytest.mark.parametrize(
    ("lengths", "absorbed", "rope"),
    [
        ([(150, 150)], 0, ROPE),
        ([(1, 70), (3, 3), (20, 200), (131, 330)], 4, ROPE),
        ([(2, 70), (20, 200)], 2, 0),
    ],
    ids=["fresh", "mixed", "no rope"],
)
def test_long_spans_are_expanded_in_chunks(
    device, lengths, absorbed, rope, kv_dtype, random, few_programs, monkeypatch
):
    monkeypatch.setattr("moeray.kernels.gpu.attention_ops.EXPAND_TOKENS", 20)
    ops = CudaOps(device, 140_000, graph_tokens=0, flashinfer=False)  # room for 128 keys
    p, attend, seen = Problem(lengths, kv_dtype, device, random, rope), ops.attend, []
    monkeypatch.setattr(ops, "attend", lambda *args: seen.extend(args[1]) or attend(*args))
    ops.scratch.take(torch.uint8, (ops.scratch.nbytes,))[0].fill_(255)  # no numbers
    ops.run(
        None, lengths, lambda: ops.attend_latent(p.queries, p.up, p.cache, p.batch, SCALE, p.out)
    )
    assert len(seen) == absorbed
    p.check()


def best_positions(p, queries, weights, top):
    expected = torch.full((len(queries), top), -1, dtype=torch.int32)
    for token, rows in enumerate(p.rows_seen()):
        products = queries[token].cpu().double() @ rows[:, -INDEX_DIMS:].T
        scores = weights[token].cpu().double() @ products.relu()
        best = scores.argsort(descending=True, stable=True)[:top].sort().values
        expected[token, : len(best)] = best
    return expected


def whole_numbers(p, kv_dtype, heads, random):
    """Scores that are exact in any order of adding, and often equal. Returns queries, weights."""
    rows = random(*p.values.shape).round()
    rows[..., ::32] = 127  # so that q8 holds the others exactly
    p.cache, p.values = as_cache(rows, kv_dtype)
    queries = random(len(p.queries), heads, INDEX_DIMS).round()
    queries[..., ::32] = 0
    return queries, random(len(p.queries), heads + 3)[:, 3:].round()


@KV_DTYPES
@pytest.mark.parametrize("splits", [1, 4])
def test_the_best_positions_are_chosen_and_attended(device, kv_dtype, splits, random, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.indexer.SPLITS", splits)
    monkeypatch.setattr("moeray.kernels.gpu.indexer.PROGRAMS", 20)
    monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", 10)
    ops = CudaOps(device, 60_000, graph_tokens=0, flashinfer=False)  # for some tokens at a time
    p = Problem([(1, 1), (2, 71), (2, 2200)], kv_dtype, device, random)
    cache, values, chosen = p.cache, p.values, ops.zeros((5, 70), "int32")
    queries, weights = whole_numbers(p, kv_dtype, 3, random)
    weights[3] = -weights[3].abs() - 1  # the best are then zeros, of either sign
    ops.choose(queries, weights, p.cache, p.batch, chosen)
    assert torch.equal(chosen.cpu(), best_positions(p, queries, weights, 70))

    p.cache, p.values = cache, values
    ops.attend_sparse(p.queries, p.up, p.cache, p.batch, chosen, 1, SCALE, p.out)
    p.check(chosen)


def test_one_graph_chooses_at_every_length(cuda, random):
    ops, p = CudaOps(cuda, 8 << 20), Problem([(1, 131_072), (1, 3000)], "bf16", cuda, random)
    (queries, weights), chosen = whole_numbers(p, "bf16", 64, random), ops.zeros((2, 2048), "int32")
    for totals in ((1, 2), (131_072, 3000), (2048, 2049), (70_000, 5)):
        p.batch.positions.copy_(torch.tensor(totals) - 1)
        lengths = [(1, total) for total in totals]
        ops.run("key", lengths, lambda: ops.choose(queries, weights, p.cache, p.batch, chosen))
        assert torch.equal(chosen.cpu(), best_positions(p, queries, weights, 2048))
    assert len(ops.graphs) == 1
