import inspect
import logging
import sys
from itertools import pairwise

import pytest
import torch

from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.ops import PAGE_TOKENS
from tests.gpu import reference
from tests.gpu.reference import BFLOAT16, assert_near, paged_attention, paged_batch, unwritten

LATENT = Heads(4, 1, 512, 64, 0.12)
GROUPED = Heads(4, 2, 64, 0, 0.3)
ODD_LATENT = Heads(20, 1, 96, 16, 0.3)
DECODE = [(1, 1), (1, 64), (1, 65), (1, 150)]
MIXED = [(3, 66), (1, 130), (2, 2)]


def problem(heads, lengths, random, device, pages=8):
    dims = heads.value_dims + heads.rope_dims
    cache = random(pages, PAGE_TOKENS, dims if heads.rope_dims else 2 * heads.kv_count * dims)
    queries = random(sum(new for new, _ in lengths), heads.count, dims).bfloat16()
    out = unwritten(device, len(queries), heads.count, heads.value_dims, dtype=torch.bfloat16)
    return queries, cache.bfloat16(), paged_batch(lengths, device, pages), out


def check(ops, heads, lengths, random, pages=8):
    queries, cache, batch, out = problem(heads, lengths, random, ops.device, pages)
    ops.run(None, lengths, lambda: ops.attend(heads, queries, cache, batch, out))
    assert_near(out, paged_attention(heads, queries, cache, batch, lengths), BFLOAT16)


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED, ODD_LATENT], ids=["mla", "gqa", "odd"])
def test_our_kernel_attends(ops, heads, lengths, random):
    check(ops, heads, lengths, random)


def test_our_kernel_attends_without_splitting_keys(ops, random, monkeypatch):
    monkeypatch.setattr("moeray.kernels.gpu.own_attention.PROGRAMS", 1)
    check(ops, LATENT, MIXED, random)


@pytest.mark.parametrize("lengths", [DECODE, MIXED, [(300, 450)]], ids=["decode", "mixed", "long"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED], ids=["mla", "gqa"])
def test_flashinfer_attends(cuda, heads, lengths, random):
    ops = CudaOps(cuda, 0, graph_tokens=0)
    check(ops, heads, lengths, random)
    assert ops.attention.kernels == "flashinfer"


@pytest.mark.parametrize("kernels", ["flashinfer", "triton"])
@pytest.mark.parametrize(
    "heads", [Heads(128, 1, 512, 64, 0.12), Heads(16, 8, 64, 0, 0.3)], ids=["mla", "gqa"]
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


def imitate(real, attend):
    """A wrapper that takes only what the real one's signatures do, and computes in plain torch."""

    def bind(method, *args, **kwargs):
        bound = inspect.signature(getattr(real, method)).bind(None, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    class Imitation:
        def __init__(self, *args, **kwargs):
            bind("__init__", *args, **kwargs)

        def plan(self, *args, **kwargs):
            self.planned = bind("plan", *args, **kwargs)

        def run(self, *args, **kwargs):
            given = bind("run", *args, **kwargs)
            assert self.planned["causal"] and self.planned["page_size"] == PAGE_TOKENS
            given["out"].copy_(attend(self.planned, given))

    return Imitation


def attend_ragged(queries, keys, values, query_starts, page_starts, pages, lengths, scale):
    assert {t.dtype for t in (query_starts, page_starts, pages, lengths)} == {torch.int32}
    spans = zip(pairwise(query_starts), pairwise(page_starts), lengths, strict=True)
    return torch.cat(
        [
            reference.causal_attention(
                queries[first:last],
                *(part[pages[start:end]].flatten(0, 1)[:length] for part in (keys, values)),
                scale,
            )
            for (first, last), (start, end), length in spans
        ]
    )


def attend_latent(plan, run):
    csr, keys = plan["metadata"], run["kv_cache"][:, :, None]
    return attend_ragged(
        run["query"], keys, keys[..., : plan["head_dim_ckv"]],
        csr.qo_indptr, csr.kv_indptr, csr.kv_indices, csr.kv_len_arr, plan["sm_scale"],
    )  # fmt: skip


def attend_grouped(plan, run):
    starts = plan["paged_kv_indptr"]
    lengths = (starts.diff() - 1) * PAGE_TOKENS + plan["paged_kv_last_page_len"]
    return attend_ragged(
        run["q"], *run["paged_kv_cache"],
        plan["qo_indptr"], starts, plan["paged_kv_indices"], lengths, plan["sm_scale"],
    )  # fmt: skip


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED], ids=["mla", "gqa"])
def test_flashinfer_is_called_as_its_signatures_ask(device, heads, lengths, random, monkeypatch):
    flashinfer = pytest.importorskip("flashinfer")
    for module, name, attend in (
        (flashinfer.mla, "BatchMLAPagedAttentionWrapper", attend_latent),
        (flashinfer, "BatchPrefillWithPagedKVCacheWrapper", attend_grouped),
    ):
        monkeypatch.setattr(module, name, imitate(getattr(module, name), attend))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    queries, cache, batch, out = problem(heads, lengths, random, device)
    maker = AttentionMaker(device, flashinfer=True)
    maker.planned(heads, batch, lengths, replayed=lengths is DECODE).run(queries, cache, out)
    assert maker.kernels == "flashinfer"
    assert_near(out, paged_attention(heads, queries, cache, batch, lengths), BFLOAT16)


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "refuses"])
def test_the_fallback_is_announced_once(device, absent, random, monkeypatch, caplog):
    if absent:
        monkeypatch.setitem(sys.modules, "flashinfer", None)
        monkeypatch.delitem(sys.modules, "moeray.kernels.gpu.flashinfer_attention", raising=False)
    else:
        pytest.importorskip("flashinfer")
    ops = CudaOps(device, 0, graph_tokens=0)
    with caplog.at_level(logging.WARNING, "moeray"):
        for _ in range(2):
            check(ops, ODD_LATENT, [(1, 5)], random, pages=1)
    (notice,) = [r.getMessage() for r in caplog.records if r.name.startswith("moeray")]
    assert "slower Triton kernels" in notice
    assert ("import of flashinfer" if absent else "divides 128, not 20") in notice
