"""Run the GPU tests and benchmarks, and write one report. Needs neither Ray nor a network.

python -m benchmarks.gpu REPORT.md [--model v3-slice.gguf] [--only tests kernels ...]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from benchmarks.gpu import kernels, slice
from benchmarks.gpu.timing import Ceilings

ROOT = Path(__file__).parents[2]
PARTS = ("tests", "sanitizer", "kernels", "slice")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "8"]
SANITIZED = [
    f"tests/gpu/test_{name}.py" for name in ("products", "tokenwise", "experts", "attention")
]


class Failed(Exception):
    pass


def run(command: list[str], **environment: str) -> Iterator[str]:
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, text=True, capture_output=True
    )
    lines = (done.stdout + done.stderr).splitlines()
    yield from ["```", *(lines if done.returncode else lines[-2:]), "```"]
    if done.returncode:
        raise Failed


def sanitize() -> Iterator[str]:
    if not shutil.which("compute-sanitizer"):
        yield "Not run: compute-sanitizer is not on the PATH."
        return
    # Without torch's cache, every tensor has bounds of its own; but graphs cannot be recorded.
    yield from run(
        ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", *PYTEST, *SANITIZED,
         "-k", "not flashinfer and not graph and not delays"],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path)
    parser.add_argument("--model", type=Path, help="a v3-slice file; by default, one is written")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU. `pytest tests/gpu` runs what needs none.")

    with tempfile.TemporaryDirectory() as folder, args.report.open("w", buffering=1) as report:

        def write(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        model, writer = args.model or Path(folder, "v3-slice.gguf"), None
        if "slice" in args.only and not args.model:
            script = ROOT / "benchmarks/make_model.py"
            writer = subprocess.Popen([sys.executable, script, "v3-slice", model])

        def measure_slice() -> Iterator[str]:
            if writer and writer.wait():
                raise Failed
            yield from slice.measure(model, Ceilings.measure())

        parts = {
            "tests": lambda: run([*PYTEST, "tests/gpu", "-k", "not compiles"]),
            "sanitizer": sanitize,
            "slice": measure_slice,  # before others have used GPU memory in this process
            "kernels": lambda: kernels.measure(Ceilings.measure()),
        }
        write(f"# {torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} CPUs")
        write(f"\ntorch {torch.__version__}, Triton {triton.__version__}")
        failures = []
        for name in (name for name in parts if name in args.only):
            began = time.monotonic()
            write(f"\n## {name.capitalize()}\n")
            try:
                for line in parts[name]():
                    write(line)
            except Failed:
                failures.append(name)
            write(
                f"\n{'FAILED' if name in failures else 'Done'} in {time.monotonic() - began:.0f} s."
            )
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


main()
