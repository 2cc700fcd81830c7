"""The other forms in which models with recurrent layers are published, and what is refused."""

import copy
import os
import re

import numpy as np
import psutil
import pytest
import torch

from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.errors import UserError
from moeray.workers.models.step import Span
from moeray.workers.planning.planner import make_plan
from tests.support import scaled
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.families import HYBRIDS, random_model
from tests.support.hybrid_files import as_published
from tests.support.hybrid_mtp import HybridMtpReference
from tests.support.mtp import guess_each
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import load, logits, make_threads
from tests.support.text import EOS, save_tokenizer

TOKENS = random_tokens(200, 256)
NEAR = TOKENS[:90]  # within the indexer's budget, beyond which Flash-Next's MTP layer sees more


def run(path, mtp=False):
    return load(open_checkpoint(path, mtp)[0], make_threads())


@pytest.fixture(params=["qwen3-next", "qwen3.5", "flash-next"])
def fp8(request, tmp_path, monkeypatch):
    """A model with the values that it has in `tmp_path`."""
    family = request.param
    model = random_model(family, moe_intermediate_size=128, shared_expert_intermediate_size=128)
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    monkeypatch.setattr(scaled, "_LINEAR", re.compile(r".*_proj(_qkvz?|_z)?\.weight"))
    scaled.quantize_folder(tmp_path, "FP8 with BF16 scales", model)

    def quantize_table(tensors):
        shards = sorted((n for n in tensors if ".shard_" in n), key=lambda n: (len(n), n))
        for name in shards:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        module = shards[0].partition(".shard_")[0]
        tensors[f"{module}.weight_scale"] = torch.tensor([1 / 64]).bfloat16()
        model.get_submodule(module.replace("language_model.", "")).weight.copy_(
            torch.cat([tensors[n].float() for n in shards]) / 64
        )

    if family == "flash-next":
        edit_tensors(tmp_path, quantize_table)
    return model


def test_fp8(fp8, tmp_path):
    assert "FP8" in {tensor.format for tensor in open_checkpoint(tmp_path)[0].tensors.values()}
    assert_right(logprobs(fp8, TOKENS), logits(run(tmp_path), TOKENS, 75))


@pytest.mark.parametrize("requantized", [False, True])
def test_fp8_through_llama_cpps_defaults(llama_cpp, fp8, tmp_path, requantized):
    """The converter keeps a table's codes. `llama-quantize` widens them, and keeps their scale."""
    edit_json(tmp_path / "tokenizer_config.json", pad_token=EOS, unk_token=EOS)
    path = llama_cpp.convert(tmp_path, tmp_path / "model.gguf", "--outtype", "auto", "--no-mtp")
    if requantized:
        path = llama_cpp.quantize(path, tmp_path / "wide.gguf", "F32")
    assert all(shard.factor for shard in open_checkpoint(path)[0].table)
    assert_right(logprobs(fp8, TOKENS), logits(run(path), TOKENS, 75))


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_mtp_layer(tmp_path, family):
    reference = HybridMtpReference(family)
    found = guess_each(run(reference.save(tmp_path), mtp=True), NEAR, range(2))
    assert_right(reference.logprobs(NEAR), found)
    assert_right(logprobs(reference.main, TOKENS), logits(run(tmp_path), TOKENS))


@pytest.mark.parametrize("family", HYBRIDS)
def test_what_llama_cpps_converter_writes(llama_cpp, tmp_path, family):
    reference = HybridMtpReference(family)
    folder = reference.save(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", pad_token=EOS, unk_token=EOS)
    if family != "qwen3-next":
        as_published(folder)
    path = llama_cpp.convert(folder, tmp_path / "model.gguf")
    assert_right(logprobs(reference.main, TOKENS), logits(run(path), TOKENS, 75))
    assert_right(reference.logprobs(NEAR), guess_each(run(path, mtp=True), NEAR, range(2)))


def test_the_table_takes_no_memory(models, tmp_path):
    folder = copy_folder(models.folder("flash-next"), tmp_path)
    small = make_plan(open_checkpoint(folder)[0], available=1 << 40)

    def lengthen(tensors):
        last = next(saved for saved in tensors if saved.endswith("shard_15.weight"))
        tensors[last] = tensors[last].repeat(100, 1)

    edit_tensors(folder, lengthen)
    assert make_plan(open_checkpoint(folder)[0], available=1 << 40) == small
    model = run(folder)
    logits(model, TOKENS)
    assert not [each for each in psutil.Process().memory_maps() if str(folder) in each.path]


def test_a_table_that_cannot_be_read_fails_the_step(models, tmp_path):
    model = run(folder := copy_folder(models.folder("flash-next"), tmp_path))
    os.truncate(folder / "model.safetensors", 1000)
    with pytest.raises(UserError, match=r"n-gram table in .* cannot be read"):
        model.forward([Span(TOKENS, 0, range(4))])


def test_a_step_without_the_earlier_tokens_is_refused(models):
    model = run(models.folder("flash-next"))
    model.forward([Span(TOKENS[:10], 0, [0])])
    with pytest.raises(ValueError, match="text"):
        model.forward([Span(TOKENS[10:20], 10, [0])])


def test_deferred_experts_are_refused_by_name(models):
    with pytest.raises(UserError, match="Drop --deferred-experts"):
        Trades(deferred_experts=1).apply(open_checkpoint(models.folder("flash-next"))[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_value_heads": 5}, "linear_num_value_heads must be a multiple of 2"),
        ({"linear_value_head_dim": 64}, "linear_value_head_dim = 64"),
        ({"linear_conv_kernel_dim": 40}, "a convolution over 40 tokens"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types must be"),
        ({"layer_types": ["linear_attention"] * 4}, "at least one layer"),
        ({"attn_output_gate": False}, "attn_output_gate = False"),
        ({"indexer_compress_ratio": 3}, "groups of 3 tokens"),
        ({"indexer_budget": 98}, "indexer_budget must be a multiple of 4"),
        ({"ple_layer_ids": [1, 2]}, "ple_layer_ids must be one"),
        ({"ple_layer_ids": [1]}, "lacks the tensor blk.0.ple_key"),
        ({"eos_token_id": None}, "eos_token_id must be"),
        ({"hc_count": 2}, "output_hc_norm is 1 x 1024"),
    ],
)
def test_settings_that_cannot_run_are_refused(models, tmp_path, changes, cause):
    edit_json(copy_folder(models.folder("flash-next"), tmp_path) / "config.json", **changes)
    with pytest.raises(UserError, match=cause):
        open_checkpoint(tmp_path / "model")


def test_floats_are_rounded_on_request(models):
    checkpoint = open_checkpoint(models.folder("flash-next"))[0]
    exact, rounded = (
        logits(load(checkpoint, make_threads(), quantize=q), TOKENS) for q in (None, "q8")
    )
    assert 0 < np.median(abs(exact - rounded)) < 0.15
