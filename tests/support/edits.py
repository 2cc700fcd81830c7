"""Changed copies of the shared test models."""

import json
import shutil
from pathlib import Path

import gguf
from safetensors.torch import load_file, save_file

from tests.support.gguf_files import encode_weights, write_gguf

ABSENT = object()


def copy_folder(source: Path, parent: Path) -> Path:
    return Path(shutil.copytree(source, parent / "model"))


def edit_json(path: Path, **changes) -> None:
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))


def edit_tensors(folder: Path, edit) -> None:
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def edited_gguf(model, folder: Path, keys=(), tensors=lambda tensors: None, **options) -> Path:
    """`keys` maps a GGUF key to its new value, or to ABSENT."""

    def edit(writer, found):
        for key, value in dict(keys).items():
            writer.kv_data[0].pop(key, None)
            if value is not ABSENT:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        tensors(found)

    weights = encode_weights(model, "BF16")
    return write_gguf(folder / "model.gguf", model.config, weights, edit=edit, **options)
