"""Models as transformers saves them: config.json beside safetensors files."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.families import family_of_config
from moeray.workers.checkpoints.families.family import Family
from moeray.workers.checkpoints.files import Fields, damaged, mapped
from moeray.workers.checkpoints.mtp import has_mtp_layer, with_mtp_layer
from moeray.workers.checkpoints.names import usual_name
from moeray.workers.checkpoints.scaled import SCHEMES, join_scales, require_readable
from moeray.workers.checkpoints.shapes import checked, require_whole_files
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.towers.kinds import KINDS
from moeray.workers.checkpoints.towers.open import with_own_tower
from moeray.workers.checkpoints.towers.tensors import IN_SAFETENSORS
from moeray.workers.checkpoints.vocabulary import Vocabulary, folder_vocabulary
from moeray.workers.errors import UserError

INDEX = "model.safetensors.index.json"
_TYPES = ("BF16", "F16", "F32", "F8_E8M0", "I64", *SCHEMES)
# Their language model's settings are under `text_config`.
_WITH_VISION = "deepseek_v41", "glm5_next", *(name for kind in KINDS for name in kind.model_types)
# The scales here are for activations and cached values, which the kernels round in their own way.
_UNUSED = re.compile(
    r"vision_tower\.|visual\.|mm_projector\.|^(vision\.|aligner\.|image_|__metadata__$)"
    r"|\.(inv_freq|weight_shape|(input|input_global|activation|k|v)_scale)$"
)
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_config(folder: Path) -> tuple[Fields, Family]:
    config = Fields.from_json(folder / "config.json")
    outer = config
    kind = config.get("model_type", str)
    if kind in _WITH_VISION and ("text_config" in config or "hidden_size" not in config):
        config = config.section("text_config").with_defaults(model_type=f"{kind}_text")
        if outer.get("tie_word_embeddings", bool, False):
            config = Fields(config.path, config.values | {"tie_word_embeddings": True})
    family = family_of_config(config.get("model_type", str), config.path)
    for settings in (outer, config):
        if "quantization_config" in settings:
            require_readable(settings.section("quantization_config"))
    return config, family


def weight_files(folder: Path) -> tuple[Path, ...]:
    if not (folder / INDEX).exists() and not any(folder.glob("*-of-*.safetensors")):
        return (folder / "model.safetensors",)
    names = Fields.from_json(folder / INDEX).get("weight_map", dict).values()
    return tuple(folder / name for name in sorted(set(map(str, names))))


def open_safetensors(
    folder: Path, mtp: bool = False, images: bool = True
) -> tuple[Checkpoint, Vocabulary]:
    config, family = read_config(folder)
    files = weight_files(folder)
    saved, tower = {}, {}
    for name, read in (entry for file in files for entry in _read_header(file)):
        if IN_SAFETENSORS.match(name):
            tower[name] = read
        elif not _UNUSED.search(name):
            saved[name] = read()
    require_whole_files(saved.values())
    config, saved = family.convert(family.complete(config), saved)
    design = family.design(config)
    found = {
        usual_name(name, family.tensor_names, design.spec.layers): tensor
        for name, tensor in join_scales(saved).items()
    }
    unused_mtp = not mtp and has_mtp_layer(design, found)
    if mtp:
        design = with_mtp_layer(folder, design, found)
    checkpoint = replace(checked(folder, files, design, found), unused_mtp=unused_mtp)
    vocabulary = folder_vocabulary(config, design.spec.vocab_size)
    if images:
        checkpoint = with_own_tower(checkpoint, vocabulary, Fields.from_json(config.path), tower)
    return checkpoint, vocabulary


def _read_header(path: Path) -> list[tuple[str, Callable[[], StoredTensor]]]:
    """The `safetensors` package gives neither offsets nor mapped bytes, only copies of tensors.

    Without torch it cannot give even those for BF16 or FP8.
    """
    with mapped(path) as data:
        start = 8 + int.from_bytes(data[:8], "little")
        if start > min(len(data), _MAX_HEADER_BYTES):
            raise damaged(path, "its header is incomplete")
        header = data[8:start]
    try:
        entries = json.loads(header)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header is invalid ({error})") from None
    if not isinstance(entries, dict):
        raise damaged(path, "its header is not a JSON object")
    return [(name, partial(_tensor, path, start, name, entry)) for name, entry in entries.items()]


def _tensor(path: Path, start: int, name: str, entry: object) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            *outer, columns = shape or [1]
        case _:
            raise damaged(path, f"its header's entry for {name} is invalid")
    if dtype not in _TYPES:
        raise UserError(
            f"{path}: tensor {name} has type {dtype}, which moeray cannot read. "
            f"Use the model's GGUF, or safetensors that hold only {', '.join(_TYPES)}."
        )
    tensor = StoredTensor(path, start + begin, dtype, math.prod(outer), columns)
    if tensor.nbytes != end - begin:
        raise damaged(path, f"the shape of {name} does not match its size")
    return tensor
