"""Choosing a GGUF's tower among the mmproj files around it.

Nothing in such a file proves whose it is: Kimi K2.5's has the shapes of K2.6's. So names decide.
"""

import re
from collections.abc import Collection
from pathlib import Path

from moeray.workers.checkpoints.gguf_names import first_shards, model_name

# Where a name goes on from the model to the type of its weights.
_TYPE = re.compile(r"(?<![a-z0-9])((ud|i1|smol)[-_.])?([it]?q\d|(b|mx|nv)?fp?(4|8|16|32))")
_BEST_TYPES = "bf16", "f16", "f32"  # the published weights are bfloat16


def around(model: Path) -> list[Path]:
    """The folders to look in. Repositories often have a folder for each type, and one tower."""
    own = model.parent
    return [own, own.parent] if _TYPE.search(own.name.lower()) else [own]


def is_mmproj(file: Path) -> bool:
    return "mmproj" in file.name.lower()


def candidates(model: Path, files: Collection[Path]) -> list[Path]:
    """Those of `files` whose names make them this model's, the best first.

    One that names no model counts only where no other model would take it too.
    """
    own = _words(model)

    def fits(file: Path) -> bool:
        if words := _words(file):
            return own[: len(words)] == words
        depth = 1 if file.parent == model.parent else 2
        near = (other for other in files if file.parent in other.parents[:depth])
        return all(_words(other) == own for other in first_shards(near))

    def rank(file: Path) -> tuple[int, int, int, Path]:
        best = [*(type in file.name.lower() for type in _BEST_TYPES), True].index(True)
        return -len(_words(file)), -len(file.parts), best, file

    folders = around(model)
    return sorted((f for f in files if f.parent in folders and is_mmproj(f) and fits(f)), key=rank)


def _words(file: Path) -> list[str]:
    """Of the model's name. A dot between digits belongs to a version."""
    name = _TYPE.split(model_name(file).lower())[0]
    words = re.findall(r"(?:[^-_ .]|(?<=\d)\.(?=\d))+", name)
    return [word for word in words if word not in ("mmproj", "model", "ggml")]
