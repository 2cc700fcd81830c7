import os
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from benchmarks import make_model
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.gpu.plan import RING_SLOTS, plan_gpu
from moeray.workers.plan import GB
from moeray.workers.rates import Rates, Speeds

CONTEXT = 131_072
RAM = 512 * GB


@pytest.fixture(scope="module")
def v3_file(tmp_path_factory):
    """DeepSeek-V3's header at Q4_K_M, before a hole of 400 GB."""
    shape = replace(make_model.SHAPES["v3-slice"], layers=61, dense_layers=3, vocab=129_280)
    path = tmp_path_factory.mktemp("v3") / "v3.gguf"
    writer, total = gguf.GGUFWriter(path, "deepseek2"), 0
    make_model.add_hyperparameters(writer, shape)
    make_model.add_tokenizer(writer, shape.vocab)
    for name, dims, kind in make_model.tensors(shape):
        if down := re.match(r"blk\.(\d+)\.ffn_down", name):  # as llama.cpp's recipe has it
            layer = int(down[1])
            if layer < 7 or layer >= 53 or (layer - 7) % 3 == 2:
                kind = gguf.GGMLQuantizationType.Q6_K
        block, size = gguf.GGML_QUANT_SIZES[kind]
        total += (nbytes := int(np.prod(dims)) // block * size)
        writer.add_tensor_info(name, dims, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    assert total == pytest.approx(404 * GB, rel=0.01)  # the published files' size
    os.truncate(path, path.stat().st_size + total + 64)
    return path


@pytest.fixture(scope="module")
def v3(v3_file):
    return open_checkpoint(v3_file)[0]


def test_v3_plans_into_24_gb_at_full_context(v3):
    plan = plan_gpu(v3, 24 * GB, max_context=CONTEXT, available=RAM)
    assert plan.spare_bytes >= 0
    assert plan.capacity.pages * PAGE_TOKENS >= CONTEXT
    assert plan.pool_bytes >= CONTEXT * 61 * 576 * 2
    assert 10 * GB < plan.weight_bytes < 11.5 * GB
    assert plan.capacity.step_tokens >= 2048
    assert RING_SLOTS * plan.slot_bytes <= GB


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"gpu_bytes": 16 * GB}, "max_context"),
        ({"gpu_bytes": 32 * GB, "gpu_layers": 4}, "gpu_layers"),
        ({"gpu_bytes": 24 * GB, "hot_experts": 20}, "hot_experts"),
        ({"gpu_bytes": 80 * GB, "available": 380 * GB}, "gpu_layers"),
    ],
)
def test_a_refusal_names_a_setting_that_fits(v3, settings, remedy):
    settings = {"max_context": CONTEXT, "available": RAM} | settings
    with pytest.raises(UserError) as refusal:
        plan_gpu(v3, **settings)
    value = re.search(rf"--{remedy.replace('_', '-')} (\d+)", str(refusal.value))[1]
    plan = plan_gpu(v3, **settings | {remedy: int(value)})
    assert plan.spare_bytes >= 0 and plan.total_bytes <= settings["available"]


def test_ram_and_gpu_memory_add_up(v3):
    none, some = (plan_gpu(v3, 80 * GB, gpu_layers=n, hot_experts=0, available=RAM) for n in (0, 3))
    assert sum(none.expert_bytes) - sum(some.expert_bytes) == some.shelf_bytes > 18 * GB


def test_spare_memory_becomes_context_and_then_hot_experts(v3):
    small, large = (plan_gpu(v3, size * GB, available=RAM) for size in (20, 48))
    assert 32_768 < small.capacity.context < large.capacity.context == v3.spec.max_context
    assert min(large.places.values()) >= 5
    assert small.spare_bytes >= 0 and 0 <= large.spare_bytes < 2 * GB


def test_rates_follow_from_the_published_sizes(v3):
    plan = plan_gpu(v3, 24 * GB, max_context=CONTEXT, hot_experts=0, available=RAM)
    rates = Rates(v3, None, plan, Speeds(200e9, 1e12, 1e20, 1e20, 25e9))
    experts = 400 * GB  # 654B weights at 4.9 bits
    decode, prefill = rates.decode(0), rates.prefill(0)
    assert (decode.bound, prefill.bound) == ("RAM bandwidth", "PCIe")
    assert decode.tokens_per_second == pytest.approx(200e9 / (experts / 32), rel=0.02)
    streamed = plan.capacity.step_tokens * 25e9 / experts
    assert prefill.tokens_per_second == pytest.approx(streamed, rel=0.02)


@pytest.fixture
def moeray():
    pytest.importorskip("pydantic")  # a GPU host may have only what the benchmark needs
    from typer.testing import CliRunner

    from moeray.cluster.cli import app

    return lambda *args: CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_the_command_plans_for_another_machine(moeray, v3_file):
    flags = "--gpu-memory 24GB --memory 512GB --max-context 131072 --device cuda:0,cuda:3"
    shown = moeray("plan", v3_file, *flags.split(), "--memory-bandwidth", 300).output
    assert len(re.findall(r"cuda:[03]: 2\d\.\d of 24\.0 GB", shown)) == 2
    assert re.search(r"decode .* at token +0, bound by RAM bandwidth", shown)
    assert re.search(r"prefill .* at token 131,072, bound by attention", shown)


def test_the_command_plans_for_the_cpu(moeray, tiny):
    shown = moeray("plan", tiny[0]).output
    assert "expert-0" in shown and "RAM bandwidth" in shown and "cuda" not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device gpu", "Use cpu, cuda"),
        ("--device cpu --gpu-layers 1", "need --device cuda"),
        ("--gpu-memory lots", "--gpu-memory"),
        ("--gpu-memory 8GB --gpu-layers 2", "--gpu-layers is 2, but this model allows at most 1"),
        ("--gpu-memory 8GB --hot-experts 9", "allows at most 8"),
        ("--gpu-memory 8GB --attention-workers 2", "a GPU for each"),
        ("--gpu-memory 100MB", "on the GPU, but 0.1 GB is available"),
        ("--device cuda:99", "no cuda:99" if torch.version.cuda else "built without CUDA"),
    ],
)
def test_bad_settings_are_refused(moeray, tiny, flags, message):
    with pytest.raises(UserError, match=message):
        moeray("plan", tiny[0], *flags.split())
