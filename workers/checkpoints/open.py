"""Opening a checkpoint, whatever its format."""

from pathlib import Path

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.gguf_model import first_shards, open_gguf
from moeray.workers.checkpoints.safetensors_model import open_safetensors
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError


def open_checkpoint(path: Path | str, mtp: bool = False) -> tuple[Checkpoint, Vocabulary]:
    """Read and check the headers of a GGUF file, any of its shards, or a model's folder.

    With `mtp`, the checkpoint has its multi-token prediction layer too.
    """
    checkpoint, vocabulary = _open(Path(path).absolute(), mtp)
    return checkpoint.stamped(), vocabulary


def _open(path: Path, mtp: bool) -> tuple[Checkpoint, Vocabulary]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a GGUF file or a model's folder.")
    if path.suffix == ".safetensors":
        return open_safetensors(path.parent, mtp)
    if not path.is_dir():
        return open_gguf(path, mtp)
    if any(path.glob("*.safetensors")):
        return open_safetensors(path, mtp)

    models = first_shards(path.glob("*.gguf")) or first_shards(path.glob("*/*.gguf"))
    if not models:
        raise UserError(
            f"{path} holds no .safetensors or .gguf file. Download the model's weights into it."
        )
    if len(models) > 1:
        names = ", ".join(str(model.relative_to(path)) for model in models)
        raise UserError(f"{path} holds several models: {names}. Give the path of one.")
    return open_gguf(models[0], mtp)
