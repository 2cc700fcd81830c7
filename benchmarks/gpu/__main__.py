"""Run the GPU tests and benchmarks, and write one report. Needs neither Ray nor a network.

python -m benchmarks.gpu REPORT.md [--model v3-slice.gguf] [--only compile tests ...]

Each part ends within nine minutes. A later call adds its parts to the report, and finds what an
earlier one compiled in Triton's and FlashInfer's caches.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.report import Report, has_failed

ROOT = Path(__file__).parents[2]
# Each part's seconds on 16 cores, the most telling first. In CPU seconds, FlashInfer's modules
# take 540 to compile, a Triton kernel about one, and the CPU's kernel tests 130.
PARTS = {
    "compile": 420,
    "tests": 420,
    "slice": 480,
    "families": 480,
    "kernels": 300,
    "cpu": 360,
    "sanitizer": 420,
}
MACHINE_SECONDS = 50  # mostly for importing torch from a cold disk


def run(seconds: float, name: str, scale: str, *paths: Path) -> tuple[list[str], str]:
    """A part's lines, and how it ended. Each has a process, as one CUDA error spoils the rest."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.parts", name, scale, *paths]
    interpreted = {"TRITON_INTERPRET": str(int(scale == "dry" and name != "compile"))}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        part = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | interpreted,
            start_new_session=True,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            status = part.wait(seconds)
            ending = f"FAILED with status {status}" if status else "Done"
        except subprocess.TimeoutExpired:
            ending = "STOPPED at its time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)
            part.wait()
        output.seek(0)
        return output.read().splitlines(), ending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path, help="it is added to, if it exists")
    parser.add_argument("--model", type=Path, help="a v3-slice file; by default, one is written")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, in the interpreter")
    args = parser.parse_args()
    scale, names = "dry" if args.dry_run else "full", [name for name in PARTS if name in args.only]
    lines, ending = run(MACHINE_SECONDS * args.patience, "machine", scale)
    if ending != "Done":
        sys.exit("\n".join([*lines, ending]))
    machine = lines[-1]  # after any warnings
    if machine.startswith("No GPU") and names != ["cpu"]:
        sys.exit("There is no GPU. `pytest tests/gpu`, --dry-run and --only cpu need none.")

    report, failed = Report(args.report, machine, [*PARTS]), False
    with tempfile.TemporaryDirectory() as folder:
        model = (args.model or Path(folder, "v3-slice.gguf")).absolute()
        for name in names:
            print(f"\n## {name}\n", flush=True)
            began = time.monotonic()
            lines, ending = run(PARTS[name] * args.patience, name, scale, model)
            lines += ["", f"{ending} after {time.monotonic() - began:.0f} s."]
            report.add(name, lines)
            print(*lines, sep="\n", flush=True)
            failed |= has_failed(lines)
    print("", *report.summary(), sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
