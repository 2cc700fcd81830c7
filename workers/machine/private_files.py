"""Writing to the cache folder, whose contents reveal users' prompts."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def write_private(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Create a file that only its owner can read, and that appears whole or not at all."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
