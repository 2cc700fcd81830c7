"""Models in GGUF, in one file or split over several."""

from dataclasses import replace
from pathlib import Path

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.families import family_of_gguf
from moeray.workers.checkpoints.families.family import Design, Family
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.gguf_names import model_name, shards
from moeray.workers.checkpoints.mtp import has_mtp_layer, with_mtp_layer
from moeray.workers.checkpoints.names import usual_name
from moeray.workers.checkpoints.scaled import join_gguf_scales
from moeray.workers.checkpoints.shapes import checked, require_whole_files
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.vocabulary import Vocabulary, gguf_vocabulary
from moeray.workers.errors import UserError


def open_gguf(path: Path, mtp: bool = False) -> tuple[Checkpoint, Vocabulary]:
    files = shards(path)
    headers = [read_header(file) for file in files]
    for index, (header, _) in enumerate(headers):
        number, count = header.get("split.no", int, 0), header.get("split.count", int, 0) or 1
        if (number, count) != (index, len(files)):
            raise UserError(
                f"{header.path} is part {number + 1} of {count}, but is not named so. Keep all "
                f"parts in one folder, with names like NAME-{number + 1:05}-of-{count:05}.gguf."
            )
    metadata = headers[0][0]
    saved = {name: tensor for _, tensors in headers for name, tensor in tensors.items()}
    require_whole_files(saved.values())
    saved = join_gguf_scales(saved)

    architecture = metadata.get("general.architecture", str)
    family = family_of_gguf(architecture, metadata.path)
    # Some conversions keep a drafter under its published names.
    found = {usual_name(n, family.tensor_names): t for n, t in saved.items() if n[:4] != "mtp."}
    keys = metadata.under(architecture)
    tokens = metadata.get("tokenizer.ggml.tokens", list)
    config = {
        "model_type": architecture,
        "vocab_size": keys.positive("vocab_size", len(tokens)),
        "tie_word_embeddings": "output" not in found,
        **family.config_from_gguf(keys, found),
    }
    design = family.design(Fields(metadata.path, config))
    unused_mtp = not mtp and (has_mtp_layer(design, found) or _has_side_file(path, family, design))
    if mtp:
        if not has_mtp_layer(design, found) and (side := _side_file(path)):
            files, found = (*files, side), found | _layer_in(side, family, design.spec.layers)
        design = with_mtp_layer(metadata.path, design, found)
    checkpoint = replace(checked(metadata.path, files, design, found), unused_mtp=unused_mtp)
    if len(tokens) > design.spec.vocab_size:
        raise keys.invalid("vocab_size", f"at least the tokenizer's {len(tokens)} tokens")
    return checkpoint, gguf_vocabulary(metadata)


def _side_file(path: Path) -> Path | None:
    """llama.cpp's converter can write the multi-token prediction layer to a file of its own."""
    if (namesake := path.with_name(f"mtp-{model_name(path)}.gguf")).exists():
        return namesake
    sides = sorted(path.parent.glob("mtp-*.gguf"))
    if len(sides) > 1:
        raise UserError(
            f"{path} has no multi-token prediction layer, and several files beside it may hold "
            f"one: {', '.join(side.name for side in sides)}. Name the right one {namesake.name}."
        )
    return sides[0] if sides else None


def _has_side_file(path: Path, family: Family, design: Design) -> bool:
    """One that fits. Unless it is asked for, a wrong one is no error."""
    try:
        return bool((side := _side_file(path)) and _layer_in(side, family, design.spec.layers))
    except UserError:
        return False


def _layer_in(side: Path, family: Family, layer: int) -> dict[str, StoredTensor]:
    header, saved = read_header(side)
    require_whole_files(saved.values())
    saved = join_gguf_scales(saved)
    found = {usual_name(name, family.tensor_names): tensor for name, tensor in saved.items()}
    own = {name: tensor for name, tensor in found.items() if name.startswith(f"blk.{layer}.")}
    if not own or header.get("general.architecture", str) not in family.gguf_architectures:
        raise UserError(
            f"{side} is not the multi-token prediction layer of a {family.gguf_architectures[0]}"
            f" model with {layer} layers. Put this model's own beside it."
        )
    outer = family.mtp_file_names.items()
    return own | {f"blk.{layer}.{within}": found[name] for name, within in outer if name in found}
