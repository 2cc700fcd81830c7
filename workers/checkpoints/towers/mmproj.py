"""Choosing a GGUF's tower among the mmproj files around it.

Nothing in such a file proves whose it is: Kimi K2.5's has the shapes of K2.6's. So names decide.
"""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path

from moeray.workers.checkpoints.gguf_names import first_shards, model_name

_TYPE = re.compile(r"ud|i1|smol|[it]?q\d\w*|(b|mx|nv)?fp?\d+(_\w+)?")
_BEST_TYPES = "bf16", "f16", "f32"  # the published weights are bfloat16


def around(model: Path) -> list[Path]:
    """The folders to look in. Repositories often have a folder for each type, and one tower."""
    own = model.parent
    for_type = own.name and model_name(model).lower().endswith(own.name.lower())
    return [own, own.parent] if for_type or _TYPE.match(own.name.lower()) else [own]


def is_mmproj(file: Path) -> bool:
    return "mmproj" in file.name.lower()


def candidates(model: Path, files: Collection[Path]) -> list[Path]:
    """Those of `files` whose names make them this model's, the best first.

    One that names no model counts only in a folder that has no other model.
    """
    own = _words(model)

    def fits(file: Path) -> bool:
        if words := _words(file):
            return own[: len(words)] == words
        others = first_shards(other for other in files if other.parent == file.parent)
        return all(_words(other) == own for other in others)

    def rank(file: Path) -> tuple[int, int, int, Path]:
        parts = _parts(file)
        best = next((i for i, type in enumerate(_BEST_TYPES) if type in parts), len(_BEST_TYPES))
        return -len(_words(file)), -len(file.parts), best, file

    folders = around(model)
    return sorted((f for f in files if f.parent in folders and is_mmproj(f) and fits(f)), key=rank)


def listed(files: Iterable[Path]) -> str:
    return ", ".join(sorted(file.name for file in files))


def _parts(file: Path) -> list[str]:
    """A dot between digits belongs to a version."""
    return re.split(r"[- ]|(?<!\d)\.|\.(?!\d)|(?<=mmproj)_|_(?=mmproj)", model_name(file).lower())


def _words(file: Path) -> list[str]:
    """Of the model's name, which ends where that of the type begins."""
    parts = (part for part in _parts(file) if part not in ("", "mmproj", "model", "ggml"))
    return list(takewhile(lambda part: not _TYPE.fullmatch(part), parts))
