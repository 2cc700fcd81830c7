"""Print one part of the report: python -m benchmarks.gpu.parts PART full|dry [MODEL]"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
import triton

from benchmarks import make_model
from benchmarks.gpu import kernels, slice
from benchmarks.gpu.scale import DRY, FULL, Scale
from benchmarks.gpu.targets import verdict
from moeray.kernels.gpu import softmax, stack
from tests.gpu.interpreter import hasten_interpreter

WORKERS = ["-n", str(min(8, len(os.sched_getaffinity(0))))] if find_spec("xdist") else []
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", *WORKERS]
KERNELS = ("products", "tokenwise", "experts", "attention", "latent")


def machine(scale: Scale) -> Iterator[str]:
    if scale.real and not torch.cuda.is_available():
        sys.exit("There is no GPU. `pytest tests/gpu` and --dry-run run what needs none.")
    name = torch.cuda.get_device_name() if scale.real else "A dry run, whose figures mean nothing"
    yield f"# {name}, {len(os.sched_getaffinity(0))} CPUs"
    yield f"\ntorch {torch.__version__}, Triton {triton.__version__}"


def passes(target: str, command: list[str], **environment: str) -> Iterator[str]:
    """Its output goes straight to the report, so a run that is cut short leaves some."""
    yield "```"
    status = subprocess.run(command, env=os.environ | environment).returncode
    yield from ["```", verdict(target, status == 0, f"Exit status {status}.")]


def tests(scale: Scale) -> Iterator[str]:
    chosen = "not compiles and not test_serve" if scale.real else "test_tokenwise"
    yield from passes("tests", [*PYTEST, "tests/gpu", "-k", chosen])


def sanitizer(scale: Scale) -> Iterator[str]:
    if not (scale.real and shutil.which("compute-sanitizer")):
        yield "Not run: it needs a GPU, and compute-sanitizer on the PATH."
        return
    # Without torch's cache, every tensor has bounds of its own; but graphs cannot be recorded.
    yield from passes(
        "sanitizer",
        ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no",
         "--target-processes=all", *PYTEST, *(f"tests/gpu/test_{name}.py" for name in KERNELS),
         "-k", "not flashinfer and not graph and not delays"],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )  # fmt: skip


def main() -> None:
    name, size, *paths = sys.argv[1:]
    scale = FULL if size == "full" else DRY
    if not scale.real:
        hasten_interpreter()
        stack.PROGRAMS = softmax.PROGRAMS = 1  # its time goes by their count
    if name == "model":
        return make_model.write(paths[0], "v3-slice", scale.shape)
    parts = {
        "machine": machine,
        "tests": tests,
        "slice": lambda scale: slice.measure(scale, Path(paths[0])),
        "kernels": kernels.measure,
        "sanitizer": sanitizer,
    }
    for line in parts[name](scale):
        print(line)


if __name__ == "__main__":
    main()
