"""The parts that run tests."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import torch

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.targets import verdict

# test_serve.py needs Ray. The tests that take no device do on a card just what they do in CI.
ON_A_CARD = ["tests/gpu", "--ignore=tests/gpu/test_serve.py", "-m", "device"]
KERNELS = ("products", "tokenwise", "experts", "attention", "latent")
SELECTIONS = {
    "tests": [*ON_A_CARD, "-k", "not every_family"],
    "families": [*ON_A_CARD, "-k", "every_family"],
    "cpu tests": ["tests/kernels"],
    "sanitizer": [
        *(f"tests/gpu/test_{name}.py" for name in KERNELS),
        *("-m", "device", "-k", "not flashinfer and not graph and not delays"),
    ],
}
DRY_SELECTIONS = {
    "tests": ["tests/gpu/test_tokenwise.py"],
    "families": SELECTIONS["families"],  # which are all skipped
    "cpu tests": ["tests/kernels/test_experts.py"],
}
WORKER_BYTES = 4 << 30  # of the GPU, for a test's model and CUDA


def tests(scale: Scale) -> Iterator[str]:
    return _passes("tests", scale, _gpu_workers(scale))


def families(scale: Scale) -> Iterator[str]:
    return _passes("families", scale, _gpu_workers(scale))


def cpu_tests(scale: Scale) -> Iterator[str]:
    return _passes("cpu tests", scale, len(os.sched_getaffinity(0)) // 4)  # each uses four cores


def sanitizer(scale: Scale) -> Iterator[str]:
    if not (scale.real and shutil.which("compute-sanitizer")):
        return iter(["Not run: it needs a GPU, and compute-sanitizer on the PATH."])
    # Without torch's cache, every tensor has bounds of its own; but graphs cannot be recorded.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    flags = "--error-exitcode=1", "--report-api-errors=no", "--target-processes=all"
    return _passes("sanitizer", scale, _gpu_workers(scale), ["compute-sanitizer", *flags])


def _gpu_workers(scale: Scale) -> int:
    """Each has two cores, for the two expert workers of its tests."""
    room = torch.cuda.mem_get_info()[0] // WORKER_BYTES if scale.real else 1
    return min(room, len(os.sched_getaffinity(0)) // 2)


def _passes(target: str, scale: Scale, workers: int, wrapper: Sequence[str] = ()) -> Iterator[str]:
    """Its output goes straight to the report, so a run that is cut short leaves some."""
    command = [*wrapper, sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE"]
    command += ["--continue-on-collection-errors"]  # as for a package that the host lacks
    command += ["-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    yield "```"
    status = subprocess.run(command + (SELECTIONS if scale.real else DRY_SELECTIONS)[target])
    yield from ["```", verdict(target, not status.returncode, f"Exit status {status.returncode}.")]
