"""Embeddings against transformers' towers and processors. Unmarked tests have random weights."""

import copy
import json
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np
import pytest
import torch
import transformers

from moeray.kernels.cpu import CpuOps
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.vision import sizes
from moeray.workers.vision.tiles import most_tile_tokens, tiles
from tests.kernels.cases import CPUS
from tests.support.edits import copy_folder, edit_json
from tests.support.families import HYBRIDS
from tests.support.models import SMOLVLM
from tests.support.vision import VISION, embeddings, error, finished, picture, reference_embeddings

SIZES = [(96, 64), (5, 7), (333, 150), (61, 420), (700, 560)]
LIMIT = 0.005  # keys and values are rounded to bfloat16
Q8_LIMIT = 0.03


def assert_right(tower, models, name, sizes=SIZES, limit=LIMIT):
    for size in sizes:
        expected = reference_embeddings(name, models.reference(name), picture(*size))
        assert error(embeddings(tower, picture(*size)), expected) < limit, size


@pytest.mark.parametrize("name", VISION)
def test_safetensors(models, tower_of, name):
    assert_right(tower_of(models.folder(name)), models, name)


def test_kimi_as_transformers_saves_it(models, tower_of, tmp_path):
    folder = copy_folder(models.folder("k2.5-vision"), tmp_path)
    copy.deepcopy(models.reference("k2.5-vision")).save_pretrained(folder)
    assert_right(tower_of(folder), models, "k2.5-vision", SIZES[:1])


@pytest.mark.parametrize(
    ("name", "type"),
    [*((name, "bf16") for name in VISION), ("k2.5-vision", "f16"), ("qwen3.5-vision", "q8_0")],
)
def test_the_files_of_llama_cpps_converter(llama_cpp, models, tower_of, tmp_path, name, type):
    folder = copy_folder(models.folder(name), tmp_path)
    if name == "k2.5-vision":  # or the converter takes transformers' default sizes
        published = json.loads((folder / "config.json").read_text())["vision_config"]
        both = published | {key.removeprefix("vt_"): value for key, value in published.items()}
        edit_json(folder / "config.json", vision_config=both)
    is_qwen = VISION[name][0] in HYBRIDS
    model = llama_cpp.convert(folder, tmp_path / "Model-BF16.gguf", *["--no-mtp"] * is_qwen)
    llama_cpp.convert(folder, tmp_path / f"mmproj-{type}.gguf", "--mmproj", "--outtype", type)
    tower, own = tower_of(model), tower_of(folder).spec
    if is_qwen:  # the converter leaves out the bounds of Qwen's pictures
        tower.spec = replace(tower.spec, sizing=own.sizing)
    assert_right(tower, models, name, limit=Q8_LIMIT if type == "q8_0" else LIMIT)
    ropes = [
        {rope.sections for mixer in open_checkpoint(path)[0].spec.mixers for rope in mixer.ropes()}
        for path in (model, folder)
    ]
    assert ropes[0] == ropes[1]


@pytest.mark.slow
def test_the_real_smolvlm(tower_of):
    folder, image = resolve(SMOLVLM), picture(900, 200)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)([[image]])
    tower = tower_of(folder)
    cut = tiles(tower.spec, image).tiles
    assert len(cut) == len(inputs.pixel_values[0]) == 5
    for index in (1, 4):
        pixels = torch.tensor(inputs.pixel_values[:, index : index + 1])
        with torch.no_grad():
            expected = model.model.get_image_features(pixels).pooler_output[0].numpy()
        assert error(finished(tower.encode(cut[index].pixels, 512, 512)), expected) < 0.02


def test_pieces_are_bounded_and_do_not_change_an_invariant_result(models, tower_of, monkeypatch):
    folder, image = models.folder("qwen3.5-vision"), picture(512, 480)
    whole = embeddings(tower_of(folder, invariant=True), image)
    monkeypatch.setattr("moeray.workers.vision.tower.THREAD_OPERATIONS", 2e8)
    tower = tower_of(folder, CPUS[:1], invariant=True)
    list(tower.load())
    attend, rows = tower._ops.attend_all, [0]

    def counted(queries, *others):
        rows[-1] += len(queries)
        attend(queries, *others)

    tower._ops.attend_all = counted
    for _ in tower.encode(image.tobytes(), *image.size):
        rows.append(0)
    assert sum(rows) == 960 * tower.spec.layers
    assert 1e8 < max(rows) * sizes.patch_operations(tower.spec, 960) <= 2e8
    assert np.array_equal(embeddings(tower, image), whole)


def test_encodings_may_interleave_or_be_given_up(models, tower_of):
    folder, images = models.folder("k2.5-vision"), [picture(56, 84, seed) for seed in range(2)]
    alone, tower = [embeddings(tower_of(folder), image) for image in images], tower_of(folder)
    abandoned, first, second = (tower.encode(i.tobytes(), *i.size) for i in (images[1], *images))
    list(islice(abandoned, 3))  # within the load
    abandoned.close()
    list(tower.load())
    list(islice(first, 3))
    assert np.array_equal(finished(second), alone[1])
    assert np.array_equal(finished(first), alone[0])


@pytest.mark.parametrize("name", ["qwen3.5-vision", "smolvlm-vision"])
def test_the_plans_sizes_are_what_it_allocates(models, tower_of, monkeypatch, name):
    changes, zeros = [], CpuOps.zeros

    def counted(tensor, size):
        changes.append(size(tensor))
        weakref.finalize(tensor, changes.append, -changes[-1])
        return tensor

    monkeypatch.setattr(CpuOps, "zeros", lambda *a: counted(zeros(*a), lambda t: t.nbytes))
    monkeypatch.setattr(
        CpuOps, "place", lambda _, m: counted(replace(m), lambda t: t.panels.nbytes)
    )
    tower, (checkpoint, _) = tower_of(models.folder(name)), open_checkpoint(models.folder(name))
    list(tower.load())
    held = (getattr(weight, "panels", weight).nbytes for weight in tower._weights.values())
    assert sum(held) == sizes.weight_bytes(checkpoint).total() and not changes
    tile = tiles(tower.spec, picture(2000, 2000)).tiles[0]
    assert tile.rows * tile.columns == most_tile_tokens(tower.spec)
    finished(tower.encode(tile.pixels, tile.width, tile.height))
    assert 0.9 < max(accumulate(changes)) / sizes.device_bytes(checkpoint) <= 1
    assert sum(changes) == 0


def test_a_file_that_changed_before_the_first_image_is_not_read(models, tower_of, tmp_path):
    folder = copy_folder(models.folder("smolvlm-vision"), tmp_path)
    tower = tower_of(folder)
    shutil.copy(models.folder("qwen3.5-vision") / "model.safetensors", folder)
    with pytest.raises(UserError, match="has changed since the server started"):
        embeddings(tower, picture(64, 64))


_ALONE = """
import sys
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.vision.tower import Tower
threads = ThreadPool([int(sys.argv[2])])
list(Tower(open_checkpoint(sys.argv[1])[0], CpuOps(threads), threads).encode(bytes(3072), 32, 32))
print({"PIL", "torch"} & set(sys.modules))
"""


def test_a_worker_imports_neither_pillow_nor_torch(models):
    command = [sys.executable, "-c", _ALONE, models.folder("qwen3.5-vision"), str(CPUS[0])]
    assert subprocess.check_output(command, text=True).strip() == "set()"
