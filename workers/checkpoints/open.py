"""Opening a checkpoint, whatever its format."""

from pathlib import Path

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.gguf_model import open_gguf
from moeray.workers.checkpoints.gguf_names import first_shards
from moeray.workers.checkpoints.safetensors_model import open_safetensors
from moeray.workers.checkpoints.towers.open import with_mmproj
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError


def open_checkpoint(
    path: Path | str, mtp: bool = False, images: bool = True
) -> tuple[Checkpoint, Vocabulary]:
    """Read and check the headers of a GGUF file, any of its shards, or a model's folder.

    With `mtp`, the checkpoint has its multi-token prediction layer too. Without `images`, its
    vision tower is not looked for.
    """
    checkpoint, vocabulary = _open(Path(path).absolute(), mtp, images)
    return checkpoint.stamped(), vocabulary


def _open(path: Path, mtp: bool, images: bool) -> tuple[Checkpoint, Vocabulary]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a GGUF file or a model's folder.")
    if path.suffix == ".safetensors":
        return open_safetensors(path.parent, mtp, images)
    if path.is_dir() and any(path.glob("*.safetensors")):
        return open_safetensors(path, mtp, images)
    checkpoint, vocabulary = open_gguf(_only_gguf(path) if path.is_dir() else path, mtp)
    return with_mmproj(checkpoint, vocabulary) if images else checkpoint, vocabulary


def _only_gguf(path: Path) -> Path:
    models = first_shards(path.glob("*.gguf")) or first_shards(path.glob("*/*.gguf"))
    if not models:
        raise UserError(
            f"{path} holds no .safetensors or .gguf file. Download the model's weights into it."
        )
    if len(models) > 1:
        names = ", ".join(str(model.relative_to(path)) for model in models)
        raise UserError(f"{path} holds several models: {names}. Give the path of one.")
    return models[0]
