import copy
import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from moeray.kernels.matrix import pack, unpack
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.families import random_model
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import load, logits, make_threads
from tests.support.scaled import SCHEMES, quantize_folder
from tests.support.specs import assert_same_spec, assert_same_weights
from tests.support.text import save_tokenizer

SCALES = "model.layers.1.mlp.experts.3.down_proj.weight_scale"


@pytest.fixture
def folder(models, tmp_path):
    return copy_folder(models.scaled("k2", "INT4")[0], tmp_path)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A small model of a family in a scheme, and the float32 one that holds exactly its weights."""

    def make(family, scheme, **changes):
        model = random_model(family, **{"num_hidden_layers": 2} | changes)
        copy.deepcopy(model).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("m"))
        save_tokenizer(folder)
        return folder, quantize_folder(folder, scheme, model)

    return make


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_is_what_its_library_reads_back(quantized, scheme):
    folder, model = quantized("qwen3-moe", scheme, moe_intermediate_size=256, num_experts=4)
    tensor = open_checkpoint(folder)[0].tensors["blk.1.ffn_down_exps.3"]
    expected = model.state_dict()["model.layers.1.mlp.experts.down_proj"][3]
    assert tensor.format == scheme.split()[0]
    # NVFP4's two scales may be multiplied in either order.
    assert_same = partial(np.testing.assert_allclose, rtol=3e-7 * (tensor.format == "NVFP4"))
    assert_same(tensor.floats(), expected)

    part = tensor.row_range(32, 256).row_range(64, 160)  # across two of FP8's tiles
    assert_same(part.floats(), expected[96:192])
    assert_same(unpack(pack(part.format, part.raw(), part.columns)), expected[96:192])


@pytest.mark.parametrize(
    ("family", "scheme", "sizes"),
    [
        ("qwen3-moe", "FP8 with BF16 scales", {"moe_intermediate_size": 128}),
        ("minimax", "FP8", {"intermediate_size": 128}),
        # As in GLM-4.5-Air, the dense layer is no whole number of FP8's blocks wide.
        ("glm-air", "FP8 by row", {"moe_intermediate_size": 128, "intermediate_size": 192}),
        ("glm-air", "NVFP4", {"moe_intermediate_size": 128, "intermediate_size": 192}),
    ],
)
def test_each_family_runs_in_its_published_type(quantized, family, scheme, sizes):
    folder, model = quantized(family, scheme, **sizes)
    tokens = random_tokens(100, 256)
    found = logits(load(open_checkpoint(folder)[0], make_threads()), tokens, 90)
    assert_right(logprobs(model, tokens), found)


def test_fp8_experts_that_the_kernels_cannot_take_are_refused(quantized):
    with pytest.raises(UserError, match=r"a width of 96 in .*_exps"):
        open_checkpoint(quantized("qwen3-moe", "FP8 by row")[0])


def test_scales_of_activations_are_skipped(folder):
    before = open_checkpoint(folder)[0].tensors.keys()
    extra = ("self_attn.o_proj.input_scale", "self_attn.k_scale")
    edit_tensors(folder, lambda t: t.update({f"model.layers.0.{n}": torch.ones(1) for n in extra}))
    assert open_checkpoint(folder)[0].tensors.keys() == before


def test_fp8_tiles_cut_short_at_the_last_rows(models):
    folder, model = models.scaled("v3", "FP8")
    tensor = open_checkpoint(folder)[0].tensors["blk.0.attn_kv_a_mqa"]
    assert (tensor.format, tensor.rows) == ("FP8", 576)
    expected = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
    assert np.array_equal(tensor.floats(), expected)


def test_other_fp8_tiles_are_refused(folder):
    settings = {"quant_method": "fp8", "weight_block_size": [1, 32]}
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(UserError, match="weight_block_size"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_bits", 8), ("group_size", 16), ("symmetric", False), ("type", "float")],
)
def test_other_int4_schemes_are_refused(folder, key, value):
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    quantization["config_groups"]["group_0"]["weights"][key] = value
    edit_json(folder / "config.json", quantization_config=quantization)
    with pytest.raises(UserError, match=f"{key} = {value!r}"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(SCALES), "has no scales"),
        (lambda t: t.update({SCALES: t[SCALES].half()}), "F16 scales"),
        (lambda t: t.update({SCALES: t[SCALES][1:].clone()}), "do not match"),
        (lambda t: t.update({"lm_head.weight_scale": torch.ones(1)}), "which is not quantized"),
    ],
)
def test_wrong_scales_are_refused(folder, edit, cause):
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=cause):
        open_checkpoint(folder)


def test_other_algorithms_of_modelopt_are_refused(folder):
    edit_json(folder / "config.json", quantization_config={"quant_algo": "NVFP4_AWQ"})
    with pytest.raises(UserError, match="NVFP4_AWQ"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(f"{SCALES}_2"), "F8_E4M3 scales"),
        (lambda t: t.update({f"{SCALES}_2": torch.ones(2)}), "anything but one float32"),
    ],
)
def test_nvfp4_needs_one_scale_for_each_matrix(quantized, edit, cause):
    folder, _ = quantized("qwen3-moe", "NVFP4 of ModelOpt", moe_intermediate_size=128)
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=cause):
        open_checkpoint(folder)


def test_a_cut_file_is_refused(folder):
    path = folder / "model.safetensors"
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(UserError, match="cut short"):
        open_checkpoint(folder)


def test_kimi_k25_opens_as_its_language_model(models, tmp_path):
    text = models.reference("k2")
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"intermediate_size": 32},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    found, expected = open_checkpoint(tmp_path)[0], open_checkpoint(models.folder("k2"))[0]
    text_only = replace(found.spec, vision=None, why_no_vision=expected.spec.why_no_vision)
    assert_same_spec(text_only, expected.spec)
    assert_same_weights(found, expected)


def test_kimi_k26_as_published_with_int4_under_its_vision_model(models, folder):
    def nest(tensors):
        nested = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors |= nested | {"vision_tower.encoder.norm.weight": torch.ones(4).double()}

    expected = open_checkpoint(models.scaled("k2", "INT4")[0])[0]
    edit_tensors(folder, nest)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    found = open_checkpoint(folder)[0]
    assert found.spec == expected.spec
    assert_same_weights(found, expected)
