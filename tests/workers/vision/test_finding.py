"""Finding a model's tower, and serving text when it has none that can be used."""

import shutil
from pathlib import Path

import pytest
import torch

from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.towers.mmproj import candidates
from moeray.workers.engine.store.facts import model_facts
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.mmproj import NAME, write_mmproj, write_text_model
from tests.support.vision import embeddings, error, picture, reference_embeddings


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("gguf") / "Small-1.5B-BF16.gguf")


@pytest.fixture
def model(written, tmp_path):
    return Path(shutil.copy(written, tmp_path))


# Each line is the model, the file that it gets (or none), and then the other files.
FOLDERS = """
Kimi-K2.5-Q4_X.gguf mmproj-BF16.gguf mmproj-F32.gguf mmproj-F16.gguf Kimi-K2.5-UD-IQ2_XXS.gguf
UD-Q2_K_XL/Kimi-K2.5-UD-Q2_K_XL-00001-of-00008.gguf mmproj-F16.gguf mmproj-Q8_0.gguf
IQ3_K/Kimi-K2.5-smol-IQ3_K.gguf mmproj-Kimi-K2.5-F16.gguf
Q_A3B-Q4_0/Q_A3B-Q4_0-00001-of-00002.gguf mmproj-Q_A3B-f16.gguf imatrix.gguf
Qwen3.5-27B.i1-Q4_K_M.gguf Qwen3.5-27B.mmproj-f16.gguf Qwen3.5-27B.mmproj-Q8_0.gguf
Qwen3.5-27B-Q4_K_M.gguf mmproj-model-f16.gguf mtp-Qwen3.5-27B.gguf
Qwen3.5-27B-tuned-Q8_0.gguf mmproj-Qwen3.5-27B-BF16.gguf mmproj-Qwen3.6-27B-BF16.gguf
Qwen3.5-27B-tuned-Q8_0.gguf mmproj-Qwen3.5-27B-tuned-F32.gguf mmproj-Qwen3.5-27B-BF16.gguf
Kimi-K2.6-Q4_X.gguf mmproj-Kimi-K2.6-Q4_X.gguf mmproj-F16.gguf Kimi-K2.5-Q4_X.gguf
qwen3.5_27b_q4_k_m.gguf mmproj_Qwen3.5-27B_f16.gguf
model.gguf mmproj.gguf
Kimi-K2.6-Q4_X.gguf none mmproj-Kimi-K2.5-F16.gguf mmproj-Kimi-K2-F16.gguf
Kimi-K2.6-Q4_X.gguf none mmproj-F16.gguf Kimi-K2.5-Q4_X.gguf
K2.6-Q4_X/Kimi-K2.6-Q4_X.gguf none mmproj-F16.gguf K2.5-Q4_X/Kimi-K2.5-Q4_X.gguf
Q4_X/Kimi-K2.6-Q4_X.gguf none mmproj-F16.gguf Kimi-K2.5-Q4_X.gguf
Q4_X/Kimi-K2.6-Q4_X.gguf none Q4_X/mmproj-F16.gguf Q4_X/Kimi-K2.5-Q4_X.gguf
kimi/Kimi-K2.6-Q4_X.gguf none mmproj-F16.gguf other/mmproj-F16.gguf
Kimi-K2.6/Kimi-K2.6.gguf none mmproj-F16.gguf
"""


@pytest.mark.parametrize("line", FOLDERS.strip().splitlines())
def test_names_choose_the_tower(line):
    model, expected, *_ = files = list(map(Path, line.split()))
    found = candidates(model, [file for file in files if file.suffix])
    assert found[:1] == ([expected] if expected.suffix else [])


@pytest.mark.parametrize("swapped", [False, True])
def test_a_folder_with_a_model_and_its_tower(models, tower_of, model, swapped):
    write_mmproj(model.with_name("Small-1.5B.mmproj-f32.gguf"), models.reference(NAME), (), swapped)
    expected = reference_embeddings(NAME, models.reference(NAME), picture(90, 50))
    assert error(embeddings(tower_of(model.parent), picture(90, 50)), expected) < 0.005


def why_not(path):
    """The text model must be what it is without a tower."""
    (found, _), (plain, _) = open_checkpoint(path), open_checkpoint(path, images=False)
    assert found == plain and found.tower is None and found.spec.vision is None
    assert str(Path(path).parent) not in found.spec.why_no_vision
    return found.spec.why_no_vision


def test_a_tower_changes_nothing_that_text_is_cached_by(models, model):
    before, _ = open_checkpoint(model)
    write_mmproj(model.with_name("mmproj-F32.gguf"), models.reference(NAME))
    after, _ = open_checkpoint(model)
    assert after.tower and open_checkpoint(model, images=False)[0].tower is None
    assert (after.files, model_facts(after.spec)) == (before.files, model_facts(before.spec))


def test_a_gguf_says_why_it_has_no_tower(models, model):
    reference, file = models.reference(NAME), model.with_name("mmproj-F32.gguf")
    assert "Download the model's mmproj file" in why_not(model)
    write_mmproj(model.with_name("mmproj-Large-F32.gguf"), reference)
    assert "mmproj-Large-F32.gguf. Name the right one mmproj-Small-1.5B-BF16.gguf" in why_not(model)
    for keys in ({"vision.projection_dim": 512}, {"projector_type": "gemma3"}):
        write_mmproj(file, reference, keys)
        assert "mmproj-F32.gguf is another model's" in why_not(model)
    write_mmproj(file, reference, {"vision.block_count": 1})
    assert "the tensor blk.1." in why_not(model)
    file.write_bytes(write_mmproj(file, reference).read_bytes()[:-1000])
    assert "mmproj-F32.gguf is damaged or cut short" in why_not(model)

    write_mmproj(good := model.with_name("mmproj-Q8_0.gguf"), reference)
    assert [*open_checkpoint(model)[0].tower.stamps] == [good]


def test_a_model_for_text_ignores_a_tower_beside_it(models, tmp_path):
    write_mmproj(tmp_path / "mmproj-F32.gguf", models.reference(NAME))
    model = shutil.copy(models.gguf("llama"), tmp_path)
    assert why_not(model) == "This model has no vision tower."


def _drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def _retype(type, name="model.visual.blocks.0.attn.proj.weight"):
    return lambda tensors: tensors.update({name: tensors[name].to(type)})


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda folder: edit_tensors(folder, _drop("visual")), "saved without its vision tower"),
        (lambda folder: edit_tensors(folder, _drop("merger.norm")), "lacks the tensor post_ln"),
        (lambda folder: edit_tensors(folder, _retype(torch.float64)), "has type F64"),
        (lambda folder: edit_tensors(folder, _retype(torch.float8_e4m3fn)), "the type F8_E4M3"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "not valid JSON"),
        (
            lambda folder: edit_json(folder / "preprocessor_config.json", image_std=[1, 0, 1]),
            "image_std must be positive",
        ),
        (
            lambda folder: edit_json(
                folder / "config.json", vision_config={"deepstack_visual_indexes": [8]}
            ),
            "uses deepstack_visual_indexes = [8]",
        ),
    ],
)
def test_safetensors_say_why_they_have_no_tower(models, tmp_path, edit, reason):
    edit(folder := copy_folder(models.folder("qwen3.5-vision"), tmp_path))
    assert reason in why_not(folder)


def test_a_tower_of_another_kind_is_named(models):
    assert "cannot run the vision tower of glm5_next" in why_not(models.folder("glm-5.3"))
