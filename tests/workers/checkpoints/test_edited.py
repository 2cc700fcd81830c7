"""Folders as users and fine-tuning leave them. No value in them is dropped."""

import contextlib
import json

import numpy as np
import pytest
import torch
import transformers

from moeray.cluster.text import Tokenizer
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.models.rope import frequencies
from tests.support.edits import ABSENT, copy_folder, edit_json, edit_tensors
from tests.support.families import FAMILIES
from tests.support.text import EOS, TURN, make_tokenizer
from tests.workers.checkpoints.test_refusals import assert_refused

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
FREE = make_tokenizer().get_vocab_size()  # the first id that tokenizer.json leaves unused
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edited(models, tmp_path, family, **changes):
    folder = copy_folder(models.folder(family), tmp_path)
    edit_json(folder / "config.json", **changes)
    return folder


def assert_same_rope(rope, folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb
    assert np.allclose(frequencies(rope), expected.inv_freq, rtol=1e-5, atol=0)
    assert rope.yarn.amplitude == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("qwen3-moe", {"type": "yarn", **YARN}),
        ("qwen2", {"rope_type": "yarn", **YARN}),
        ("glm", {"type": "yarn", **YARN}),
        ("minimax", {"type": "yarn", **YARN, "rope_theta": None}),
        ("v2", {"factor": 64.0}),
    ],
)
def test_rope_scaling_adds_to_rope_parameters(models, tmp_path, family, added):
    """transformers drops the file's own values here, so it is given the two as one."""
    folder = edited(models, tmp_path, family, rope_scaling=added)
    rope = open_checkpoint(folder)[0].spec.mixers[0].rope
    own = json.loads((folder / "config.json").read_text())["rope_parameters"]
    whole = own | {key: value for key, value in added.items() if value} | {"rope_type": "yarn"}
    edit_json(folder / "config.json", rope_scaling=ABSENT, rope_parameters=whole)
    assert rope.theta == own["rope_theta"] and rope.yarn.factor == added["factor"]
    assert_same_rope(rope, folder)


def test_the_original_context_may_stand_outside_the_rope_settings(models, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 256}
    folder = edited(models, tmp_path, "qwen2", **changes)
    assert_same_rope(open_checkpoint(folder)[0].spec.mixers[0].rope, folder)


def test_rope_settings_by_the_kind_of_layer(models, tmp_path):
    by_kind = {"full_attention": {"rope_type": "default", "rope_theta": 1234.0}}
    folder = edited(models, tmp_path, "qwen2", rope_parameters=by_kind)
    assert open_checkpoint(folder)[0].spec.mixers[0].rope.theta == 1234


def test_a_setting_added_below_the_files_own_null(models, tmp_path):
    path = edited(models, tmp_path, "qwen2", rope_scaling=None) / "config.json"
    added = json.dumps({"rope_scaling": {"type": "yarn", **YARN}})
    path.write_text(f"{path.read_text()[:-1]}, {added[1:]}")
    assert open_checkpoint(path.parent)[0].spec.mixers[0].rope.yarn.factor == 4


def spec_or_refusal(folder):
    with contextlib.suppress(UserError):
        checkpoint = open_checkpoint(folder)[0]
        return checkpoint.spec, checkpoint.tensors


@pytest.mark.parametrize("family", FAMILIES)
def test_a_setting_left_out_is_that_of_transformers_or_is_refused(models, tmp_path, family):
    folder = edited(models, tmp_path, family)
    whole = json.loads((path := folder / "config.json").read_text())
    whole["model_type"] = FAMILIES[family]["model_type"]
    designs = {}
    for key in whole.keys() - {"model_type"}:
        path.write_text(json.dumps({name: whole[name] for name in whole.keys() - {key}}))
        if found := spec_or_refusal(folder):
            transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
            designs[key] = found, spec_or_refusal(folder)
    assert len(designs) > 5
    assert [key for key, (ours, theirs) in designs.items() if theirs not in (None, ours)] == []


def last_value_differs(tensors):
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD][-1, -1] += 1


@pytest.mark.parametrize(
    ("edit", "shared"),
    [
        (lambda tensors: None, False),
        (last_value_differs, False),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}), True),
        (lambda tensors: tensors.pop(HEAD), True),
        (lambda tensors: tensors.pop(EMBEDDING), True),
    ],
    ids=["trained apart", "one value apart", "a copy", "no head", "only the head"],
)
def test_the_head_of_a_model_that_says_it_is_tied(models, tmp_path, monkeypatch, edit, shared):
    monkeypatch.setattr("moeray.workers.checkpoints.stored._COMPARED_ROWS", 300)
    folder = edited(models, tmp_path, "v3", tie_word_embeddings=True)
    edit_tensors(folder, edit)
    tensors = open_checkpoint(folder)[0].tensors
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert np.array_equal(tensors["output"].floats(), model.lm_head.weight.detach())
    assert np.array_equal(tensors["token_embd"].floats(), model.model.embed_tokens.weight.detach())
    assert (tensors["output"] == tensors["token_embd"]) == shared  # and so in memory once


def with_spare_rows(models, tmp_path):
    def pad(tensors):
        for name in {EMBEDDING, HEAD} & tensors.keys():
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 8))

    edit_tensors(folder := edited(models, tmp_path, "llama", vocab_size=FREE + 8), pad)
    return folder


def decoder(*entries):
    return {"added_tokens_decoder": {str(FREE + i): entry for i, entry in enumerate(entries)}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": decoder({"content": "<a>", "special": True}, {"content": "<b>"})},
        {"tokenizer_config": decoder({"content": "<a>", "lstrip": True, "rstrip": True})},
        {"tokenizer_config": decoder({"content": "<a>"}) | {"pad_token": "<a>"}},
        {"tokenizer_config": {"added_tokens_decoder": {"2": {"content": TURN, "rstrip": True}}}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<a>", EOS]}},
        {"tokenizer_config": {"extra_special_tokens": ["<a>"], "pad_token": "<b>"}},
        {"tokenizer_config": {"extra_special_tokens": {"image_token": "<a>"}}},
        {"special_tokens_map": {"pad_token": {"content": "<a>"}}},
        {"added_tokens": {"<b>": FREE + 1, "<a>": FREE, TURN: 2}},
        {"added_tokens": {"<a>": FREE}, "tokenizer_config": {"extra_special_tokens": ["<a>"]}},
    ],
)
def test_tokens_that_tokenizer_json_lacks_are_those_of_transformers(models, tmp_path, files):
    folder = with_spare_rows(models, tmp_path)
    for name, values in files.items():
        if not (path := folder / f"{name}.json").exists():
            path.write_text("{}")
        edit_json(path, **values)
    found = Tokenizer(open_checkpoint(folder)[1])
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    text = f"the <a> fox<b>{TURN} dog{EOS}"
    ids = found.encode(text)
    assert ids == reference(text).input_ids != make_tokenizer().encode(text).ids
    assert found.decode(ids) == reference.decode(ids)
    special = {index for index, token in reference.added_tokens_decoder.items() if token.special}
    assert {i for i in found.control_ids if i >= FREE} == {i for i in special if i >= FREE}


def test_a_listed_token_keeps_its_id_after_a_gap(models, tmp_path):
    folder = with_spare_rows(models, tmp_path)
    listed = {str(FREE + 5): {"content": "<a>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    found = Tokenizer(open_checkpoint(folder)[1])
    assert found.encode("<a>") == [FREE + 5] and found.decode([FREE + 5]) == "<a>"


@pytest.mark.parametrize(
    ("index", "cause"),
    [("2", f"gives it to {TURN!r}"), ("999999999", "no such id"), ("x", "keyed by token ids")],
)
def test_a_listed_token_whose_id_it_cannot_have(models, tmp_path, index, cause):
    settings = edited(models, tmp_path, "llama") / "tokenizer_config.json"
    edit_json(settings, added_tokens_decoder={index: {"content": "<a>"}})
    assert_refused(settings.parent, settings, cause)


def test_a_named_token_that_the_model_has_no_row_for_stays_text(granite, tmp_path):
    for file in granite.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (settings := tmp_path / "tokenizer_config.json").unlink()
    settings.write_bytes((granite / settings.name).read_bytes())
    edit_json(settings, pad_token="[PAD]")
    found, published = (open_checkpoint(folder)[1] for folder in (tmp_path, granite))
    assert found.tokenizer_json == published.tokenizer_json
