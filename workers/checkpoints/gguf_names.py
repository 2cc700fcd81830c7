"""What the names of GGUF files say."""

import re
from collections.abc import Iterable
from pathlib import Path

_SIDE_FILE = re.compile(
    r".*(?i:mmproj)|(mtp|dspark|dflash|eagle3)-|(.*[-._])?imatrix(_\w+)?\.gguf$"
)
_SHARD = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", re.DOTALL)


def shards(path: Path) -> tuple[Path, ...]:
    """Every file of the model that `path` belongs to. Links stay links: their targets are blobs."""
    if not (match := _SHARD.fullmatch(path.name)):
        return (path,)
    stem, count = match.groups()
    return tuple(path.with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count)))


def model_name(path: Path) -> str:
    """The same for every shard."""
    match = _SHARD.fullmatch(path.name)
    return match[1] if match else path.name.removesuffix(".gguf")


def first_shards(files: Iterable[Path]) -> list[Path]:
    """One file for each model. Others hold a vision tower, a drafter or an importance matrix."""
    return sorted({shards(file)[0] for file in files if not _SIDE_FILE.match(file.name)})
