"""Adding its tower to a checkpoint, or else the reason why it takes no images."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from moeray.workers.checkpoints.checkpoint import Checkpoint, StoredTower
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.gguf_names import model_name
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.towers import mmproj
from moeray.workers.checkpoints.towers.kinds import KINDS, TowerKind
from moeray.workers.checkpoints.towers.tensors import checked_tower
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError
from moeray.workers.spec import VisionSpec

Found: TypeAlias = tuple[VisionSpec, dict[str, StoredTensor]]


def with_own_tower(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    config: Fields,
    saved: Mapping[str, Callable[[], StoredTensor]],
) -> Checkpoint:
    """For safetensors. `saved` checks each tensor's entry when it is called."""
    model_type, folder = config.get("model_type", str), config.path.parent

    def find() -> Found:
        if not (kind := next((k for k in KINDS if model_type in k.model_types), None)):
            raise UserError(f"moeray cannot run the vision tower of {model_type} models.")
        if not saved:
            raise UserError("This checkpoint was saved without its vision tower.")
        if not _has_placeholder(vocabulary, kind):
            raise UserError(f"This model's tokenizer lacks {kind.published.placeholder}.")
        spec = replace(kind.read_folder(config), out_dims=checkpoint.spec.hidden)
        return checked_tower(folder, kind, spec, {name: read() for name, read in saved.items()})

    return _with_tower(checkpoint, folder, find) if "vision_config" in config else checkpoint


def with_mmproj(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Checkpoint:
    model = checkpoint.files[0]
    for kind in KINDS:
        known = checkpoint.spec.architecture in kind.gguf_architectures
        if known and _has_placeholder(vocabulary, kind):
            find = partial(_find_mmproj, model, kind, checkpoint.spec.hidden)
            return _with_tower(checkpoint, mmproj.around(model)[-1], find)
    return checkpoint


def _has_placeholder(vocabulary: Vocabulary, kind: TowerKind) -> bool:
    return f'"{kind.published.placeholder}"' in vocabulary.tokenizer_json


def _with_tower(checkpoint: Checkpoint, folder: Path, find: Callable[[], Found]) -> Checkpoint:
    try:
        vision, tensors = find()
    except UserError as error:  # clients read it, so it leaves out the server's folders
        why = str(error).replace(f"{folder}/", "").replace(str(folder), "The checkpoint")
        return replace(checkpoint, spec=replace(checkpoint.spec, why_no_vision=why))
    stamps = {path: Stamp.of(path) for path in sorted({t.path for t in tensors.values()})}
    spec = replace(checkpoint.spec, vision=vision)
    return replace(checkpoint, spec=spec, tower=StoredTower(tensors, stamps))


def _find_mmproj(model: Path, kind: TowerKind, hidden: int) -> Found:
    folders = mmproj.around(model)
    files = [*folders[-1].glob("*.gguf"), *(folders[-1].glob("*/*.gguf") if folders[1:] else ())]
    errors = []
    for file in mmproj.candidates(model, files):
        try:
            return _read_mmproj(file, kind, hidden)
        except UserError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    seen = (file.name for file in files if file.parent in folders and mmproj.is_mmproj(file))
    if others := ", ".join(sorted(seen)):
        raise UserError(
            f"Nothing shows that any of these is the vision tower of {model.name}: {others}. "
            f"Name the right one mmproj-{model_name(model)}.gguf, and restart the server."
        )
    raise UserError(
        f"{model.name} has no vision tower beside it. Download the model's mmproj file into "
        "its folder, and restart the server."
    )


def _read_mmproj(file: Path, kind: TowerKind, hidden: int) -> Found:
    header, saved = read_header(file)
    keys = header.under("clip.vision")
    projector = keys.get("projector_type", str, header.get("clip.projector_type", str, "none"))
    width = keys.count("projection_dim")
    if (projector, width) != (kind.projector, hidden):
        raise UserError(
            f"{file} is another model's vision tower: it is {projector} for a width of {width}, "
            f"and not {kind.projector} for {hidden}. Put this model's own in its place."
        )
    return checked_tower(file, kind, replace(kind.read_mmproj(keys), out_dims=hidden), saved)
