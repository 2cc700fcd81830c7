import logging
import sys

import pytest
import torch

from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.ops import PAGE_TOKENS
from tests.gpu.loads import loads_from
from tests.gpu.reference import (
    BFLOAT16,
    as_cache,
    assert_near,
    causal_attention,
    paged_attention,
    paged_batch,
    unwritten,
)

LATENT = Heads(4, 1, 512, 64, 0.12)
GROUPED = Heads(4, 2, 64, None, 0.3)
ODD_LATENT = Heads(20, 1, 96, 16, 0.3)
DECODE = [(1, 1), (1, 64), (1, 65), (1, 150)]
MIXED = [(3, 66), (1, 130), (2, 2)]
RAGGED = [(1, 70), (23, 81), (1, 1), (2, 11), (35, 35), (1, 64)]


def problem(heads, lengths, random, device, pages=8):
    dims = heads.value_dims + (heads.rope_dims or 0)
    cache = random(pages, PAGE_TOKENS, dims if heads.latent else 2 * heads.kv_count * dims)
    queries = random(sum(new for new, _ in lengths), heads.count, dims).bfloat16()
    out = unwritten(device, len(queries), heads.count, heads.value_dims, dtype=torch.bfloat16)
    return queries, cache.bfloat16(), paged_batch(lengths, device, pages), out


def check(ops, heads, lengths, random, pages=8, kv_dtype="bf16"):
    queries, values, batch, out = problem(heads, lengths, random, ops.device, pages)
    cache, values = as_cache(values.float(), kv_dtype)
    ops.run(None, lengths, lambda: ops.attend(heads, queries, cache, batch, out))
    assert_near(out, paged_attention(heads, queries, values, batch, lengths), BFLOAT16)


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED, ODD_LATENT], ids=["mla", "gqa", "odd"])
def test_our_kernel_attends(ops, heads, lengths, random):
    check(ops, heads, lengths, random)


@pytest.mark.parametrize("heads", [LATENT, GROUPED, Heads(3, 1, 96, 32, 0.3)], ids=str)
def test_our_kernel_reads_8_bit_rows(ops, heads, random):
    check(ops, heads, MIXED, random, kv_dtype="q8")


@pytest.mark.parametrize(
    ("heads", "kv_dtype", "programs"),
    [
        (GROUPED, "bf16", 4),
        (Heads(24, 2, 128, None, 0.1), "q8", 28),  # a tile of ten tokens straddles two splits
        (Heads(12, 1, 256, None, 0.1), "bf16", 1),
        (Heads(3, 3, 96, None, 0.1), "q8", 1),
        (Heads(80, 1, 32, None, 0.1), "bf16", 1),  # two tokens would not fit in a tile
    ],
    ids=str,
)
def test_prefill_attends_in_a_ragged_batch(ops, heads, kv_dtype, programs, random, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", programs)
    check(ops, heads, RAGGED[:3] if heads.count == 80 else RAGGED, random, kv_dtype=kv_dtype)


def test_prefill_counts_each_heads_sink_once(ops, random):
    queries, cache, batch, out = problem(GROUPED, [(30, 80)], random, ops.device, pages=2)
    sinks = random(GROUPED.count) + 6
    OwnAttention(GROUPED, batch, ops.attention.workspace).run(queries, cache, out, sinks=sinks)
    # A sink is a first key without a value, which scores through one more dimension.
    rows = cache[batch.page_table[0, :2]].flatten(0, 1)[:80].unflatten(1, (2, 2, -1))
    keys, values = torch.nn.functional.pad(rows, (0, 1, 0, 0, 0, 0, 1, 0)).unbind(1)
    keys[0, :, -1] = 1
    widened = torch.cat([queries, (sinks / GROUPED.scale)[:, None].expand(30, -1, 1)], 2)
    assert_near(out, causal_attention(widened, keys, values, GROUPED.scale)[..., :-1], BFLOAT16)


def test_prefill_reads_a_key_once_for_sixteen_tokens(ops, random, few_programs):
    heads, lengths = Heads(16, 2, 64, None, 0.3), [(1, 9), (48, 112), (32, 32)]
    queries, cache, batch, out = problem(heads, lengths, random, ops.device)
    with loads_from(cache) as sizes:
        ops.run(None, lengths, lambda: ops.attend(heads, queries, cache, batch, out))
    assert sum(sizes) == (9 + 80 + 96 + 112 + 16 + 32) * cache[0, 0].nbytes


def test_mla_without_rope_never_asks_flashinfer(device, random, caplog):
    ops = CudaOps(device, 0, graph_tokens=0)
    check(ops, Heads(4, 1, 512, 0, 0.12), MIXED, random)
    assert (ops.attention.kernels, caplog.records) == ("triton", [])


def test_our_kernel_attends_without_splitting_keys(ops, random, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", 1)
    check(ops, LATENT, MIXED, random)


@pytest.mark.parametrize("lengths", [DECODE, MIXED, [(300, 450)]], ids=["decode", "mixed", "long"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED], ids=["mla", "gqa"])
def test_flashinfer_attends(cuda, heads, lengths, random):
    ops = CudaOps(cuda, 0, graph_tokens=0)
    check(ops, heads, lengths, random)
    assert ops.attention.kernels == "flashinfer"


@pytest.mark.parametrize("kernels", ["flashinfer", "triton"])
@pytest.mark.parametrize(
    "heads", [Heads(128, 1, 512, 64, 0.12), Heads(16, 8, 64, None, 0.3)], ids=["mla", "gqa"]
)
def test_one_graph_serves_every_length(cuda, heads, kernels, random):
    ops = CudaOps(cuda, 0, flashinfer=kernels == "flashinfer")
    longest = [(1, 131_072), (1, 700)]
    queries, cache, batch, out = problem(heads, longest, random, cuda, pages=2100)
    for totals in ((1, 2), (64, 65), (131_072, 700), (5000, 3), (2, 1)):
        lengths = [(1, total) for total in totals]
        batch.positions.copy_(torch.tensor(totals) - 1)
        ops.run("key", lengths, lambda: ops.attend(heads, queries, cache, batch, out))
        assert_near(out, paged_attention(heads, queries, cache, batch, lengths), BFLOAT16)
    assert len(ops.graphs) == 1
    assert ops.attention.kernels == kernels


@pytest.mark.parametrize(
    ("heads", "kv_dtype", "cause"),
    [
        (LATENT, "bf16", "FlashInfer is not installed"),
        (ODD_LATENT, "bf16", "divides 128, not 20"),
        (LATENT, "q8", "--kv-dtype q8"),
    ],
    ids=["absent", "refuses", "q8"],
)
def test_the_fallback_is_announced_once(
    device, heads, kv_dtype, cause, random, monkeypatch, caplog
):
    if "installed" in cause:
        monkeypatch.setitem(sys.modules, "flashinfer", None)
    ops = CudaOps(device, 0, graph_tokens=0)
    with caplog.at_level(logging.WARNING, "moeray"):
        for _ in range(2):
            check(ops, heads, [(1, 5)], random, 1, kv_dtype)
    (notice,) = [r.getMessage() for r in caplog.records if r.name.startswith("moeray")]
    assert "slower Triton kernels" in notice and cause in notice
