"""Print one part of the report: python -m benchmarks.gpu.parts PART full|dry [MODEL]"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from benchmarks import make_model
from benchmarks.gpu import compiling, cores, kernels, slice, suites
from benchmarks.gpu.scale import DRY, FULL, Scale
from benchmarks.gpu.timing import each_alone
from moeray.kernels.gpu import softmax, stack
from tests.gpu.interpreter import hasten_interpreter


def machine(scale: Scale) -> Iterator[str]:
    name = "A dry run, whose figures mean nothing"
    if scale.real:
        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    cpus = len(os.sched_getaffinity(0))
    yield f"{name}, {cpus} CPUs, torch {torch.__version__}, Triton {triton.__version__}"


def slice_of_v3(scale: Scale, path: Path) -> Iterator[str]:
    if not path.exists():
        make_model.write(str(path), "v3-slice", scale.shape)
    return slice.measure(scale, path)


def main() -> None:
    name, size, *paths = sys.argv[1:]
    scale = FULL if size == "full" else DRY
    if not scale.real:
        hasten_interpreter()
        stack.PROGRAMS = softmax.PROGRAMS = 1  # its time goes by their count
    parts = {
        "machine": machine,
        "compile": compiling.compile_all,
        "tests": suites.tests,
        "slice": lambda scale: slice_of_v3(scale, Path(paths[0])),
        "families": suites.families,
        "kernels": kernels.measure,
        "cpu": lambda scale: each_alone(cores.scaling(scale), suites.cpu_tests(scale)),
        "sanitizer": suites.sanitizer,
    }
    for line in parts[name](scale):
        print(line)


if __name__ == "__main__":
    main()
