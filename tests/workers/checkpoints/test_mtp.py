"""Finding a checkpoint's multi-token prediction layer."""

import copy

import pytest
from typer.testing import CliRunner

from moeray.cluster.cli import app
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.store.fingerprint import Numerics, start_key_seed
from moeray.workers.errors import UserError
from moeray.workers.planning.plan import GB
from moeray.workers.planning.planner import make_plan
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.mtp import MtpReference, guess_each
from tests.support.oracle import INT8_LIMITS, assert_right, random_tokens
from tests.support.running import load, make_threads
from tests.support.scaled import quantize_folder
from tests.support.specs import assert_same_spec, assert_same_weights


@pytest.fixture(scope="module")
def reference():
    return MtpReference("v3", moe_intermediate_size=128)


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    return reference.save(tmp_path_factory.mktemp("mtp"))


def opened(path):
    return open_checkpoint(path, mtp=True)[0]


def test_only_when_asked_for_is_it_planned_for_and_part_of_the_cache_key(folder, tmp_path):
    both = open_checkpoint(folder)[0], opened(folder)
    assert [any(name.startswith("blk.2.") for name in c.tensors) for c in both] == [False, True]
    without, with_it = (make_plan(c, available=100 * GB) for c in both)
    assert with_it.expert_bytes[0] == 2 * without.expert_bytes[0]
    assert with_it.kv_bytes > 1.5 * without.kv_bytes
    assert len({start_key_seed(c, tmp_path, Numerics()).result() for c in both}) == 2


def test_the_plan_says_when_it_lies_unused_and_when_drafts_are_off(models, folder):
    def shown(model, *flags):
        described = "--memory", "64GB", "--cores", "8"
        return CliRunner().invoke(app, ["plan", str(model), *described, *flags]).output

    assert "lies unused" in shown(folder) and "Drafts are off" not in shown(folder)
    assert "and MTP" in (used := shown(folder, "--speculate", "mtp")) and "unused" not in used
    on_gpu = shown(models.folder("v2"), "--gpu-memory", "8GB")
    assert "Drafts are off" in on_gpu and "unused" not in on_gpu


def test_in_fp8_as_deepseek_publishes_it(reference, folder, tmp_path):
    folder, reference, kept = copy_folder(folder, tmp_path), copy.deepcopy(reference), {}
    joining = "model.layers.2.eh_proj.weight"  # it stays in bfloat16
    edit_tensors(folder, lambda tensors: kept.update({joining: tensors.pop(joining)}))
    quantize_folder(folder, "FP8", reference.whole)
    edit_tensors(folder, lambda tensors: tensors.update(kept))
    checkpoint, tokens = opened(folder), random_tokens(40, 256)
    assert checkpoint.tensors["blk.2.ffn_up_exps.0"].format == "FP8"
    found = guess_each(load(checkpoint, make_threads()), tokens, [0])
    assert_right(reference.logprobs(tokens), found, *INT8_LIMITS)


def test_a_checkpoint_without_one_is_refused(models, folder, tmp_path):
    dropped = copy_folder(models.folder("v2"), tmp_path)
    edit_json(dropped / "config.json", num_nextn_predict_layers=1)
    for path in (dropped, models.folder("qwen2")):
        with pytest.raises(UserError, match=r"--speculate mtp needs .* none after its 3 layers"):
            opened(path)
    partial = copy_folder(folder, tmp_path / "partial")
    edit_tensors(partial, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    with pytest.raises(UserError, match=r"lacks the tensor blk\.2\.nextn\.hnorm"):
        opened(partial)


def test_it_may_be_in_a_gguf_of_its_own(reference, folder, tmp_path):
    main = reference.gguf(tmp_path / "m-Q4.gguf", lambda name: not name.startswith("blk.2."))
    with pytest.raises(UserError, match="has none"):
        opened(main)
    side = reference.gguf(tmp_path / "mtp-m-Q8.gguf", lambda name: name.startswith("blk.2."))
    assert opened(tmp_path).files == (main, side)
    assert open_checkpoint(tmp_path)[0].files == (main,)
    assert open_checkpoint(main)[0].unused_mtp and not opened(main).unused_mtp
    assert_same_weights(opened(main), opened(folder))

    other = tmp_path / "mtp-other.gguf"
    other.symlink_to(main)
    with pytest.raises(UserError, match=r"several files .* Name the right one mtp-m-Q4\.gguf"):
        opened(main)
    other.rename(tmp_path / "mtp-m-Q4.gguf")
    with pytest.raises(UserError, match=r"not the .* layer of a deepseek2 model with 2 layers"):
        opened(main)
    assert not open_checkpoint(main)[0].unused_mtp


@pytest.mark.parametrize("family", ["v3.2", "glm", "glm-flash", "glm-5"])
def test_as_llama_cpps_converter_writes_it(llama_cpp, tmp_path, family):
    folder = MtpReference(family).save(tmp_path / "folder")
    whole = llama_cpp.convert(folder, tmp_path / "whole.gguf")
    main = llama_cpp.convert(folder, tmp_path / "main.gguf", "--no-mtp")
    llama_cpp.convert(folder, tmp_path / "mtp-main.gguf", "--mtp")
    for found in map(opened, (whole, main)):
        assert_same_spec(found.spec, opened(folder).spec)
        assert_same_weights(found, opened(folder))
