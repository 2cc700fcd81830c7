"""A bad checkpoint gets one message with the cause and the remedy, from its headers alone."""

import json
import os
import random
import re
import shutil
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch

from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from tests.support.edits import ABSENT, copy_folder, edit_json, edit_tensors, edited_gguf
from tests.support.families import FAMILIES
from tests.support.quants import encode

REMEDY = re.compile(r"\. (Check|Choose|Correct|Download|Give|Keep|Restore|Run|Save|Use) .*\.$")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def assert_refused(path, *causes):
    with pytest.raises(UserError) as caught:
        open_checkpoint(path)
    message = str(caught.value)
    assert all(str(cause) in message for cause in causes), message
    assert REMEDY.search(message) and "\n" not in message, message
    return message


@pytest.fixture
def folder(models, tmp_path):
    return copy_folder(models.folder("v2-grouped"), tmp_path)


@pytest.fixture
def file(models, tmp_path):
    return shutil.copy(models.gguf("v2-grouped"), tmp_path / "model.gguf")


@pytest.fixture
def shards(models, tmp_path):
    files = open_checkpoint(models.gguf("v2", split=True))[0].files
    return [shutil.copy(file, tmp_path / file.name) for file in files]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_nothing_there(tmp_path):
    assert_refused(tmp_path / "absent.gguf", "absent.gguf does not exist")
    assert_refused(tmp_path, "holds no .safetensors or .gguf")


def test_a_file_of_another_kind(folder):
    assert_refused(folder / "config.json", "is not a GGUF file")


def test_several_ggufs_in_a_folder(file):
    shutil.copy(file, file.with_name("other.gguf"))
    assert_refused(file.parent, "model.gguf, other.gguf")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_or_cut_settings_file(folder, name):
    os.truncate(folder / name, 100)
    assert_refused(folder, folder / name, "cut short")
    (folder / name).unlink()
    assert_refused(folder, folder / name, "is missing")


@pytest.mark.parametrize("pattern", ["model-00002-*", "*.index.json"])
def test_a_missing_part_of_sharded_safetensors(models, tmp_path, pattern):
    folder = copy_folder(models.folder("v2", sharded=True), tmp_path)
    [lost] = folder.glob(pattern)
    lost.unlink()
    assert_refused(folder, lost, "is missing")


def test_weights_cut_anywhere(folder, file):
    for source, weights in ((folder, folder / "model.safetensors"), (file, file)):
        size = weights.stat().st_size
        for length in (size - 1, size // 2, 9000, 1000, 30, 7, 4, 0):
            os.truncate(weights, length)
            assert_refused(source, weights, "cut short")


def test_a_git_lfs_pointer(folder, file):
    for source, weights in ((folder, folder / "model.safetensors"), (file, file)):
        weights.write_text(LFS_POINTER)
        assert_refused(source, weights, "git lfs pull")


def test_a_cut_or_missing_gguf_shard(shards):
    os.truncate(shards[2], shards[2].stat().st_size // 2)
    assert_refused(shards[0], shards[2], "cut short")
    shards[2].unlink()
    assert_refused(shards[0], shards[2], "is missing")


def test_a_renamed_gguf_shard(shards):
    assert_refused(shards[1].rename(shards[1].with_name("model.gguf")), "is part 2 of")


@pytest.mark.parametrize(
    ("type_id", "cause"),
    [(34, "TQ1_0, which moeray cannot"), (134, "number 134")],
)
def test_an_unknown_gguf_tensor_type(file, type_id, cause):
    name = b"token_embd.weight"
    type_at = file.read_bytes().index(name) + len(name) + struct.calcsize("<I2Q")
    overwrite(file, type_at, struct.pack("<I", type_id))
    assert_refused(file, file, name.decode(), cause, "Q4_K")


def test_an_unknown_safetensors_type(folder):
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].double()}))
    assert_refused(folder, "lm_head.weight has type F64")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"hidden_size": 512}, "settings make it"),
        ({"hidden_size": "256"}, "hidden_size must be of type int"),
        ({"kv_lora_rank": ABSENT}, "kv_lora_rank must be of type int, but is missing"),
        ({"num_hidden_layers": 4}, "lacks the tensor blk.3."),
        ({"num_hidden_layers": 10**12}, "at most 4096"),
        ({"n_routed_experts": 4 * 10**12}, "more than 2048 experts"),
        ({"qk_nope_head_dim": 176, "qk_rope_head_dim": 16}, "16 values in part of a head"),
        ({"first_k_dense_replace": -1}, "zero or more"),
        ({"num_experts_per_tok": 17}, "at most 16"),
        ({"n_group": 3}, "a divisor of 16"),
        ({"rms_norm_eps": float("nan")}, "finite"),
        ({"rms_norm_eps": 10**400}, "finite"),
        ({"num_experts_per_tok": True}, "num_experts_per_tok must be of type int"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_settings_that_cannot_run(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, folder, cause)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"deepseek2.expert_gating_func": 4}, "expert_gating_func = 4"),
        ({"deepseek2.embedding_length": ABSENT}, "deepseek2.embedding_length"),
        ({"deepseek2.rope.scaling.yarn_log_multiplier": 1.0}, "a tenth of"),
        ({"tokenizer.ggml.pre": "falcon"}, "pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.pre": ABSENT}, "pre-tokenizer 'none'"),
        ({"tokenizer.ggml.model": "llama"}, "tokenizer.ggml.model = 'llama'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "unlike 'no such'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must be one for each token"),
        ({"general.sampling.top_p": 95.0}, "general.sampling.top_p must be from 0 to 1"),
        ({"general.sampling.temp": "low"}, "general.sampling.temp must be of type float"),
        ({"deepseek2.rope.scale_linear": 4.0}, "scale_linear = 4.0"),
        ({"tokenizer.ggml.tokens": ["a"] * 1000}, "the tokenizer's 1000 tokens"),
    ],
)
def test_gguf_keys_that_cannot_run(models, tmp_path, keys, cause):
    path = edited_gguf(models.reference("v2-grouped"), tmp_path, keys)
    assert_refused(path, path, cause)


_LLAMA3 = FAMILIES["llama"]["rope_parameters"]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("qwen2", {"rope_scaling": {"factor": 4.0}}, "rope_scaling must be given a rope_type"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"head_dim": 10**12}, "heads of more than"),
        ("llama", {"rope_scaling": _LLAMA3 | {"high_freq_factor": 1}}, "above low_freq_factor"),
        ("glm", {"use_qk_norm": False}, "_norm"),
        ("glm", {"rope_scaling": {"partial_rotary_factor": 2}}, "at most 1"),
        ("minimax", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_settings_of_grouped_families_that_cannot_run(models, tmp_path, family, changes, cause):
    folder = copy_folder(models.folder(family), tmp_path)
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, folder, cause)


def test_llama_ggufs_that_cannot_run(models, tmp_path):
    def refused(cause, **edits):
        assert_refused(edited_gguf(models.reference("llama"), tmp_path, **edits), cause)

    def rope_freqs(values):
        return lambda t: t.update(
            {"rope_freqs.weight": encode(values, gguf.GGMLQuantizationType.F32, None)}
        )

    refused("expert_count = 8", keys={"llama.expert_count": 8})
    refused("does not hold 32 values", tensors=rope_freqs(np.ones(16, np.float32)))
    refused("a positive factor", tensors=rope_freqs(np.zeros(32, np.float32)))


def test_a_missing_tensor(folder):
    edit_tensors(folder, lambda t: t.pop("model.layers.2.mlp.experts.7.up_proj.weight"))
    assert_refused(folder, "lacks the tensor blk.2.ffn_up_exps.7")


def test_a_tensor_that_the_decoder_would_ignore(folder):
    bias = {"model.layers.0.self_attn.o_proj.bias": torch.ones(256)}
    edit_tensors(folder, lambda tensors: tensors.update(bias))
    assert_refused(folder, "o_proj.bias")


def test_the_tokenizer_of_a_larger_model(folder, granite):
    shutil.copy(granite / "tokenizer.json", folder)
    assert_refused(folder, "has 49155 tokens")


@pytest.mark.parametrize("offset", [8, 16, 24], ids=["tensors", "keys", "key length"])
def test_absurd_sizes_in_a_gguf_header(file, offset):
    overwrite(file, offset, struct.pack("<Q", 1 << 60))
    assert_refused(file, "claims a size")


def test_an_absurd_safetensors_header(folder):
    overwrite(folder / "model.safetensors", 0, struct.pack("<Q", 1 << 60))
    assert_refused(folder, "header is incomplete")


def opens(path) -> bool:
    """Any failure but a UserError fails the test."""
    with suppress(UserError):
        ChatTemplate(Tokenizer(open_checkpoint(path)[1]))
        return True
    return False


def test_a_damaged_header_never_gives_a_traceback(folder, file):
    rng = random.Random(0)
    for source, weights in ((folder, folder / "model.safetensors"), (file, file)):
        end = min(tensor.offset for tensor in open_checkpoint(source)[0].tensors.values())
        header = weights.read_bytes()[:end]
        outcomes = set()
        for _ in range(250):
            overwrite(weights, rng.randrange(end), rng.choice([b"\0", b"\xff", b"7", b"-", b"."]))
            outcomes.add(opens(source))
            overwrite(weights, 0, header)
        assert False in outcomes and opens(source)


@pytest.mark.parametrize(
    ("family", "name"),
    [("v2-grouped", name) for name in ("config", "tokenizer_config", "generation_config")]
    + [(family, "config") for family in ("llama", "minimax")],
)
def test_a_wrong_setting_never_gives_a_traceback(models, tmp_path, family, name):
    folder = copy_folder(models.folder(family), tmp_path)
    path = folder / f"{name}.json"
    values = json.loads(path.read_text())
    outcomes = set()
    for key in values:
        for wrong in (None, -1, 0, 1.5, "x", [[]], [{}], {"a": 1}):
            path.write_text(json.dumps(values | {key: wrong}))
            outcomes.add(opens(folder))
    assert outcomes == {True, False}


def test_a_file_that_was_replaced_after_its_header_was_read(models, tmp_path):
    path = shutil.copy(models.gguf("v3"), tmp_path / "model.gguf")
    os.utime(path, (0, 0))
    checkpoint, _ = open_checkpoint(path)
    checkpoint.require_unchanged()
    for change in (lambda: shutil.copy(models.gguf("v3"), path), path.unlink):
        change()
        with pytest.raises(UserError, match="has changed since the server started"):
            checkpoint.require_unchanged()
