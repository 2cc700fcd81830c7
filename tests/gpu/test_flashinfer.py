"""FlashInfer's own Python wrappers on the CPU, with plain torch in place of its CUDA modules."""

import os
import subprocess
import sys
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.ops import PAGE_TOKENS, Batch
from tests.gpu.reference import BFLOAT16, assert_near, causal_attention, paged_attention
from tests.gpu.test_attention import DECODE, GROUPED, LATENT, MIXED, problem

flashinfer = pytest.importorskip("flashinfer")
pytestmark = pytest.mark.tools

CPU = torch.device("cpu")
MLA = "flashinfer.mla._batch_mla._backends"
CAUSAL = flashinfer.utils.MaskMode.CAUSAL.value


def attend_ragged(queries, keys, values, query_starts, page_starts, pages, lengths, scale):
    assert {t.dtype for t in (query_starts, page_starts, pages, lengths)} == {torch.int32}
    spans = zip(pairwise(query_starts), pairwise(page_starts), lengths, strict=True)
    return torch.cat(
        [
            causal_attention(
                queries[first:last],
                *(part[pages[start:end]].flatten(0, 1)[:length] for part in (keys, values)),
                scale,
            )
            for (first, last), (start, end), length in spans
        ]
    )


class Module:
    """Takes the arguments of the compiled modules, and notes what a graph would hold on to."""

    def __init__(self):
        self.addresses = set()

    def load(self, *variant):
        self.variant = variant
        return self

    def plan(self, floats, integers, pinned, query_starts, page_starts, lengths, *_):
        self.planned = query_starts, page_starts, lengths
        return []

    def run(self, _, integers, info, nope, rope, latents, turned, pages, out, lse, mask, *rest):
        heads, page_size, scale, *_ = rest
        assert (mask, heads, page_size) == (CAUSAL, nope.shape[1], PAGE_TOKENS)
        self.addresses.add((integers.data_ptr(), pages.data_ptr()))
        queries, keys = torch.cat([nope, rope], 2), torch.cat([latents, turned], 2)[:, :, None]
        *starts, lengths = self.planned
        out.copy_(attend_ragged(queries, keys, latents[:, :, None], *starts, pages, lengths, scale))

    def paged_run(self, _, integers, info, queries, keys, values, *rest, **__):
        query_starts, page_starts, pages, last_page, out, _, mask, layout, *rest = rest
        assert (mask, layout) == (CAUSAL, flashinfer.utils.TensorLayout.NHD.value)
        assert keys.stride() == values.stride()  # or it compiles another module
        assert GROUPED.scale in [value for value in rest if isinstance(value, float)]
        self.addresses.add((integers.data_ptr(), pages.data_ptr(), last_page.data_ptr()))
        lengths = (page_starts.diff() - 1) * PAGE_TOKENS + last_page
        ragged = query_starts, page_starts, pages, lengths
        out.copy_(attend_ragged(queries, keys, values, *ragged, GROUPED.scale))


@pytest.fixture
def module(monkeypatch):
    """An RTX 4090's properties, for the wrappers to check their limits against."""
    card = SimpleNamespace(
        major=8,
        minor=9,
        multi_processor_count=128,
        shared_memory_per_multiprocessor=100 << 10,
        shared_memory_per_block_optin=99 << 10,
    )
    module, empty = Module(), torch.empty
    for name, stand_in in {
        "torch.empty": lambda *shape, pin_memory=False, **options: empty(*shape, **options),
        "torch.cuda.get_device_properties": lambda _: card,
        "torch.cuda.get_device_capability": lambda _: (8, 9),
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.device": nullcontext,
        "torch.cuda.current_stream": mock.Mock(),
        "torch.cuda.Event": mock.Mock(),
        f"{MLA}._fa_common.get_compute_capability": lambda _: (8, 9),
        f"{MLA}.fa2_backend.get_batch_mla_module": module.load,
        "flashinfer.prefill.get_compute_capability": lambda _: (8, 9),
        "flashinfer.prefill.get_batch_prefill_module": module.load,
    }.items():
        monkeypatch.setattr(name, stand_in)
    return module


def planned(heads, cache, batch, lengths, replayed):
    maker = AttentionMaker(CPU, flashinfer=True)
    with mock.patch("moeray.kernels.gpu.backend.obstacle_for", return_value=None):  # such as nvcc
        attention = maker.planned(heads, cache, batch, lengths, replayed)
    assert maker.kernels == "flashinfer"  # or the log has its refusal
    return attention


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("heads", [LATENT, GROUPED], ids=["mla", "gqa"])
def test_its_wrappers_pass_our_pages_on(module, heads, lengths):
    queries, cache, batch, out = problem(heads, lengths, torch.randn, CPU)
    attention = planned(heads, cache, batch, lengths, replayed=lengths is DECODE)
    attention.run(queries, cache, out)
    assert_near(out, paged_attention(heads, queries, cache, batch, lengths), BFLOAT16)
    if lengths is DECODE:
        shorter = [(1, 1), (1, 2), (1, 64), (1, 129)]
        attention.plan(shorter)
        attention.run(queries, cache, out)
        assert_near(out, paged_attention(heads, queries, cache, batch, shorter), BFLOAT16)
        assert len(module.addresses) == 1


def plan_for_v3(lengths):
    table = torch.zeros((len(lengths), 163_840 // PAGE_TOKENS), dtype=torch.int32)
    cache, batch = torch.empty(0, dtype=torch.bfloat16), Batch(table[:, 0], table[:, 0], table)
    planned(Heads(128, 1, 512, 64, 0.1), cache, batch, lengths, replayed=False)


@pytest.mark.parametrize("lengths", [[(1, 163_840)] * 64, [(8192, 163_840)], [(128, 9000)] * 64])
def test_its_planner_accepts_our_largest_steps(module, lengths):
    plan_for_v3(lengths)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("heads", "generator", "kernel"),
    [
        (LATENT, "jit.gen_batch_mla_module", b"BatchMLAPage"),
        (GROUPED, "prefill._gen_batch_prefill_primary_module", b"BatchPrefillWithPagedKVCache"),
    ],
    ids=["mla", "gqa"],
)
def test_its_modules_compile(module, heads, generator, kernel, request, tmp_path):
    if (architecture := request.config.getoption("--nvcc")) is None:
        pytest.skip("needs --nvcc=8.9, or another architecture")
    _, cache, batch, _ = problem(heads, DECODE, torch.randn, CPU)
    planned(heads, cache, batch, DECODE, replayed=False)
    backend, *variant = module.variant
    backend = "fa3" if heads.latent and architecture == "9.0" else backend
    script = (
        "import torch, moeray.kernels.gpu.flashinfer_attention, flashinfer;"
        f"flashinfer.{generator}{(backend, *variant)}.build()"
    )
    settings = {"FLASHINFER_CUDA_ARCH_LIST": architecture, "FLASHINFER_WORKSPACE_BASE": tmp_path}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    (library,) = tmp_path.rglob("*.so")
    assert kernel in library.read_bytes()
