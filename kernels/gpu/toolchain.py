"""Whether FlashInfer can get its kernels on this host. Importing it to ask would start CUDA."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

Architecture: TypeAlias = tuple[int, int]
Release: TypeAlias = tuple[int, int]

DEFAULT_TOOLKIT = Path("/usr/local/cuda")
# The oldest CUDA with which it compiles for the cards from each architecture on.
_RELEASES = {
    (0, 0): (12, 0),
    (9, 0): (12, 3),
    (10, 0): (12, 8),
    (10, 3): (12, 9),
    (11, 0): (13, 0),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}
_PREBUILT = "run `flashinfer download-kernels` for prebuilt kernels"
_COMPLAINT = re.compile(r"(?i)\b(error|fatal)\b.*:|cannot find|not found|\bkilled\b")


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str | None = None


def obstacle_for(architecture: Architecture) -> Obstacle | None:
    if not find_spec("flashinfer"):
        remedy = "Install moeray again with its gpu extra, as in `pip install '.[gpu]'`."
        return Obstacle("FlashInfer is not installed", remedy)
    if _has_prebuilt_kernels():
        return None
    nvcc, needed = _nvcc(), _RELEASES[max(first for first in _RELEASES if first <= architecture)]
    if (found := _release_of(nvcc)) is None:
        cause = f"FlashInfer finds no nvcc (it tries {nvcc})"
    elif found < needed:
        cause = f"{nvcc} is from CUDA {dotted(found)}, too old for FlashInfer on this card"
    else:
        return None
    toolkit = f"Install the CUDA toolkit, {dotted(needed)} or later, and set CUDA_HOME to it"
    return Obstacle(cause, f"{toolkit}, or {_PREBUILT}.")


def failure(error: Exception) -> Obstacle:
    """A failed build has pages of commands before the compiler's complaint."""
    lines = str(error).splitlines() or [""]
    line = next(filter(_COMPLAINT.search, lines), lines[0])
    return Obstacle(
        f"FlashInfer failed with {type(error).__name__}: {line.strip().rstrip('.')[-300:]}",
        f"Set CUDA_HOME to the CUDA toolkit's folder, or {_PREBUILT}.",
    )


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _has_prebuilt_kernels() -> bool:
    """It ignores those of another release. flashinfer-cubin has none that we use."""
    try:
        own, prebuilt = map(metadata.version, ("flashinfer-python", "flashinfer-jit-cache"))
    except metadata.PackageNotFoundError:
        return False
    return prebuilt.partition("+")[0] == own or bool(os.getenv("FLASHINFER_DISABLE_VERSION_CHECK"))


def _nvcc() -> str:
    """In FlashInfer's order. It takes the first that is named, whether or not that exists."""
    toolkit = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH")
    if not toolkit and (on_path := shutil.which("nvcc")):
        toolkit = os.path.dirname(os.path.dirname(on_path))
    return os.getenv("FLASHINFER_NVCC") or os.path.join(toolkit or DEFAULT_TOOLKIT, "bin/nvcc")


def _release_of(nvcc: str) -> Release | None:
    try:
        answer = subprocess.run([nvcc, "--version"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"release (\d+)\.(\d+),", answer)
    return (int(found[1]), int(found[2])) if found else None
