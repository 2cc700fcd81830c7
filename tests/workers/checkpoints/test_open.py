"""However a model is stored, it opens as the same spec and the same numbers."""

import json
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from moeray.kernels.cpu import CpuOps
from moeray.kernels.matrix import unpack
from moeray.workers.checkpoints.families import kimi
from moeray.workers.checkpoints.families.deepseek import DEEPSEEK
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.errors import UserError
from tests.support.edits import ABSENT, copy_folder, edit_json, edit_tensors, edited_gguf
from tests.support.families import FAMILIES, random_model
from tests.support.gguf_files import LAYOUTS
from tests.support.running import load, make_threads
from tests.support.specs import assert_same_spec, assert_same_weights


def opened(path):
    return open_checkpoint(path)[0]


def assert_same_model(found, expected):
    assert_same_spec(found.spec, expected.spec)
    assert_same_weights(found, expected)


def test_tensors_hold_what_transformers_saved(models):
    state = models.reference("v3").state_dict()
    tensors = opened(models.folder("v3")).tensors
    layer = "model.layers.2."
    gate, up = state[layer + "mlp.experts.gate_up_proj"][5].chunk(2)
    expected = {
        "output": state["lm_head.weight"],
        "blk.0.ffn_up": state["model.layers.0.mlp.up_proj.weight"],
        "blk.2.ffn_up": state[layer + "mlp.shared_experts.up_proj.weight"],
        "blk.2.exp_probs_b": state[layer + "mlp.gate.e_score_correction_bias"][None],
        "blk.2.ffn_gate_exps.5": gate,
        "blk.2.ffn_up_exps.5": up,
        "blk.2.ffn_down_exps.5": state[layer + "mlp.experts.down_proj"][5],
    }
    for name, weight in expected.items():
        assert np.array_equal(tensors[name].floats(), weight), name


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf_and_safetensors_agree(models, family):
    assert_same_model(opened(models.gguf(family)), opened(models.folder(family)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_latent_layout_is_the_same_model(models, layout):
    assert_same_model(opened(models.gguf("v2", layout)), opened(models.folder("v2")))


def test_sharded_safetensors(models):
    sharded = opened(models.folder("v2", sharded=True))
    assert len(sharded.files) > 1
    assert_same_model(sharded, opened(models.folder("v2")))


@pytest.mark.parametrize("family", ["v2", "granite", "minimax", "qwen3-moe"])
def test_experts_as_transformers_holds_them_in_memory(models, tmp_path, family):
    def unconverted(tensors):
        tensors.clear()
        tensors.update({k: v.clone() for k, v in models.reference(family).state_dict().items()})

    folder = copy_folder(models.folder(family), tmp_path)
    edit_tensors(folder, unconverted)
    assert_same_model(opened(folder), opened(models.folder(family)))


def test_fused_gguf_experts(models, tmp_path):
    path = edited_gguf(models.reference("v2"), tmp_path, fused_experts=True)
    assert_same_model(opened(path), opened(models.folder("v2")))


def test_fused_queries_keys_and_values(models, tmp_path):
    def fuse(tensors):
        for layer, kind in product(range(3), ("weight", "bias")):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.{kind}") for part in "qkv"]
            raw = np.concatenate([part.raw for part in parts])
            tensors[f"blk.{layer}.attn_qkv.{kind}"] = parts[0]._replace(raw=raw)

    path = edited_gguf(models.reference("glm"), tmp_path, tensors=fuse)
    assert_same_model(opened(path), opened(models.folder("glm")))


def test_a_split_gguf_opens_from_any_shard_or_from_a_folder_of_links(models, tmp_path):
    first = opened(models.gguf("v2", split=True))
    assert len(first.files) > 2
    assert_same_model(first, opened(models.gguf("v2")))
    assert opened(first.files[-1]) == first
    for file in first.files:
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "mmproj-F16.gguf").touch()
    (tmp_path / "mtp-model-Q8_0.gguf").touch()
    assert_same_model(opened(tmp_path), first)


def test_a_weight_file_stands_for_its_folder(models):
    folder = models.folder("v2")
    assert opened(folder / "model.safetensors") == opened(folder)


def test_the_header_reads_as_the_gguf_package_reads_it(models):
    path = models.gguf("v3", type="Q4_K")
    metadata, tensors = read_header(path)
    reader = gguf.GGUFReader(path)
    assert metadata.values == {
        key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."
    }
    assert {name: (t.format, t.offset, t.nbytes) for name, t in tensors.items()} == {
        t.name: (t.tensor_type.name, t.data_offset, t.n_bytes) for t in reader.tensors
    }


def test_the_latent_norms_take_the_published_epsilon(models):
    assert opened(models.folder("glm-5")).spec.mixers[0].norm_eps == 1e-5
    assert opened(models.gguf("v2")).spec.mixers[0].norm_eps == 1e-6


def test_a_gguf_may_be_in_a_folder_of_its_own(models, tmp_path):
    (tmp_path / "BF16").mkdir()
    (file := tmp_path / "BF16" / "model.gguf").symlink_to(models.gguf("v2"))
    assert opened(tmp_path).files == (file,)


def test_draft_layers_are_skipped(models, tmp_path):
    def add_to_gguf(tensors):
        tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]

    keys = {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    path = edited_gguf(models.reference("v2"), tmp_path, keys, add_to_gguf)
    folder = copy_folder(models.folder("v2"), tmp_path)
    edit_tensors(folder, lambda t: t.update({"model.layers.3.enorm.weight": torch.ones(256)}))
    for source in (path, folder):
        assert_same_model(opened(source), opened(models.folder("v2")))


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_checkpoint_is_only_read_and_its_code_never_runs(models, tmp_path, kind):
    """So a read-only mount works. Permissions would not show it, since they do not bind root."""

    def files():
        return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}

    folder = copy_folder(models.folder("llama"), tmp_path)
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    file = shutil.copy(models.gguf("v2"), folder)
    before = files()
    load(opened(folder if kind == "folder" else file), make_threads())
    assert files() == before


def test_files_saved_on_windows(models, tmp_path):
    folder = copy_folder(models.folder("v2", sharded=True), tmp_path)
    (template := folder / "chat_template.jinja").write_text("a\n{{ 'b\nc' }}\n")
    clean = open_checkpoint(folder)
    template.write_text(template.read_text(), encoding="utf-8-sig", newline="\r\n")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(folder) == clean


def test_the_old_and_new_spellings_of_rope(models, tmp_path):
    folder = copy_folder(models.folder("v2"), tmp_path)
    rope = dict(FAMILIES["v2"]["rope_parameters"], rope_theta=1234.0)
    edit_json(folder / "config.json", rope_parameters=rope)
    new = opened(folder).spec
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")}}
    old["rope_scaling"] |= rope
    edit_json(folder / "config.json", rope_parameters=ABSENT, **old)
    assert opened(folder).spec == new
    assert new.mixers[0].rope.theta == 1234 and new.mixers[0].rope.yarn.factor == 32


@pytest.mark.parametrize(
    ("family", "published"),
    [
        (
            "glm",
            {"partial_rotary_factor": 0.5, "rope_scaling": None, "num_nextn_predict_layers": 1},
        ),
        ("minimax", {"partial_rotary_factor": ABSENT, "rotary_dim": 64, "use_mtp": True}),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "layer_types": ABSENT}),
        ("qwen3-moe", {"num_experts": 16, "num_local_experts": ABSENT, "mlp_only_layers": []}),
    ],
)
def test_the_spellings_of_published_settings(models, tmp_path, family, published):
    folder = copy_folder(models.folder(family), tmp_path)
    edit_json(folder / "config.json", rope_parameters=ABSENT, rope_theta=1_000_000, **published)
    assert opened(folder).spec == opened(models.folder(family)).spec


def test_yarn_that_a_user_adds_lengthens_qwens_context(models, tmp_path):
    folder = copy_folder(models.folder("qwen2"), tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    edit_json(folder / "config.json", rope_parameters=ABSENT, rope_theta=1e6, rope_scaling=yarn)
    assert opened(folder).spec.max_context == 16_384


@pytest.mark.parametrize("setting", [{"attention_factor": 1.25}, {"attn_factor": 0.878}], ids=str)
def test_the_two_settings_that_the_converter_writes_as_one(models, tmp_path, setting):
    model = random_model("qwen3", rope_parameters=FAMILIES["qwen3"]["rope_parameters"] | setting)
    [value] = setting.values()
    path = edited_gguf(model, tmp_path, {"qwen3.rope.scaling.yarn_attn_factor": value})
    expected = model.model.rotary_emb.attention_scaling
    assert opened(path).spec.mixers[0].rope.yarn.amplitude == pytest.approx(expected)


def older_gguf_spec(models, tmp_path, **changes):
    """That of a file without the keys that converters added later."""
    later = ("expert_group", "rope.scaling.yarn_beta")
    values = {
        key.removeprefix("deepseek2."): value
        for key, value in read_header(models.gguf("v3"))[0].values.items()
    }
    values = {key: value for key, value in values.items() if not key.startswith(later)} | changes
    config = DEEPSEEK.config_from_gguf(Fields(tmp_path, values), {})
    config |= {"model_type": "deepseek2", "vocab_size": 1000}
    return DEEPSEEK.design(Fields(tmp_path, config)).spec


@pytest.mark.parametrize(
    ("experts", "heads", "gating", "groups", "beta_fast"),
    [
        (256, 128, 2, (8, 4, 2), 32),  # V3
        (160, 128, None, (8, 3, 1), 32),  # V2
        (64, 16, None, (1, 1, 1), 32),  # V2-Lite
        (384, 64, 2, (1, 1, 1), 1),  # K2
    ],
)
def test_what_older_ggufs_omit(models, tmp_path, experts, heads, gating, groups, beta_fast):
    keys = {"expert_count": experts, "attention.head_count": heads, "expert_gating_func": gating}
    spec = older_gguf_spec(models, tmp_path, **keys)
    assert (spec.routing.groups, spec.routing.kept_groups, spec.routing.group_best) == groups
    assert spec.routing.scoring == ("sigmoid" if gating else "softmax")
    assert spec.mixers[0].rope.yarn.beta_fast == beta_fast


KIMI = {"expert_count": 384, "attention.head_count": 64, "attention.layer_norm_rms_epsilon": 1e-5}


@pytest.mark.parametrize(
    ("keys", "beta_fast"),
    [
        ({"general.name": "Kimi K2 Instruct 0905 BF16"}, 1),
        ({"general.name": "Kimi-K2-Thinking"}, 1),
        ({"general.name": "Merged", "general.basename": "Kimi-K2"}, 1),
        ({"tokenizer.ggml.tokens": ["a", "<|reserved_token_163605|>"]}, 1),
        ({"general.name": "Kimi K2.5"}, 32),
        ({"general.name": "Kimi_K2_6_BF16", "general.basename": "Kimi-K2"}, 32),
        ({"general.base_model.0.repo_url": "https://huggingface.co/moonshotai/Kimi-K2.5"}, 32),
        ({"general.name": "My Coder", "tokenizer.ggml.tokens": ["a", "<|media_pad|>"]}, 32),
        ({"general.name": "Kimi K2", "tokenizer.ggml.tokens": ["a", "<|media_pad|>"]}, 32),
        ({"general.name": "Kimi K2 8-bit", "general.basename": "Kimi-K2"}, 1),
        ({"general.name": "Kimi K2 Thinking REAP", "expert_count": 192}, 1),
        ({"general.name": "K2 Instruct", "tokenizer.ggml.pre": "kimi-k2", "expert_count": 192}, 1),
        ({"general.name": "K2 Instruct", "expert_count": 192}, 32),
        ({"general.name": "Kimi K2.5", "rope.scaling.yarn_beta_fast": 4.0}, 4),
    ],
)
def test_which_kimi_a_gguf_without_beta_fast_is(models, tmp_path, keys, beta_fast):
    assert (
        older_gguf_spec(models, tmp_path, **KIMI | keys).mixers[0].rope.yarn.beta_fast == beta_fast
    )


def test_a_kimi_that_cannot_be_told_is_refused_with_a_remedy_that_works(tmp_path, monkeypatch):
    model = random_model("k2", rms_norm_eps=1e-5)
    shape = model.config.n_routed_experts, model.config.num_attention_heads
    monkeypatch.setattr(kimi, "SHAPE", shape)
    path = edited_gguf(model, tmp_path, {"deepseek2.rope.scaling.yarn_beta_fast": ABSENT})
    with pytest.raises(UserError, match=r"lacks rope\.scaling\.yarn_beta_fast") as refusal:
        opened(path)
    program, *flags = shlex.split(re.search(r"gguf-new-metadata \S+ '.*?'", str(refusal.value))[0])
    command = [Path(sys.executable).with_name(program), *flags, path, tmp_path / "copy.gguf"]
    subprocess.run(command, check=True, capture_output=True)
    assert opened(tmp_path / "copy.gguf").spec.mixers[0].rope.yarn.beta_fast == 32


def test_a_router_bias_implies_sigmoid_gating(models, tmp_path):
    path = edited_gguf(models.reference("k2"), tmp_path, {"deepseek2.expert_gating_func": ABSENT})
    assert_same_spec(opened(path).spec, opened(models.folder("k2")).spec)


def test_real_granite(granite):
    checkpoint = opened(granite)
    spec = checkpoint.spec
    assert (spec.layers, spec.routing.experts, spec.mixers[0].kv_heads) == (24, 32, 8)
    assert checkpoint.tensors["output"] == checkpoint.tensors["token_embd"]
    assert pickle.loads(pickle.dumps(checkpoint)) == checkpoint


@pytest.mark.parametrize(("run", "format"), [(2, "F32"), (8, "IQ4_KS")])
def test_interleaved_rows_may_be_taken_in_any_order(models, run, format):
    checkpoint, threads = open_checkpoint(models.gguf("v3", type="IQ4_KS_R4"))[0], make_threads()
    tensor = checkpoint.tensors[name := "blk.0.attn_output"]
    rows = np.arange(tensor.rows).reshape(-1, run)[::-1].ravel()
    matrix = WeightLoader(checkpoint, CpuOps(threads), threads).packed(name, rows)
    assert matrix.format == format and np.array_equal(unpack(matrix), tensor.floats()[rows])
