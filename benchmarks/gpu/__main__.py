"""Run the GPU tests and benchmarks, and write one report. Needs neither Ray nor a network.

python -m benchmarks.gpu REPORT.md [--model v3-slice.gguf] [--only tests kernels ...]
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import targets

ROOT = Path(__file__).parents[2]
# Each part's seconds. What one does not use goes to the next.
PARTS = {"tests": 170, "slice": 160, "kernels": 60, "sanitizer": 75}


def start(*arguments: object, **options: object) -> subprocess.Popen[bytes]:
    """A process of its own, since one CUDA error spoils every later call."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.parts", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options)


def lines_of(deadline: float, *arguments: object) -> Iterator[str]:
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        part = start(*arguments, stdout=output, stderr=subprocess.STDOUT)
        try:
            status = part.wait(max(deadline - time.monotonic(), 0))
            ending = f"FAILED with status {status}" if status else "Done"
        except subprocess.TimeoutExpired:
            ending = "STOPPED at its time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)
            part.wait()
        output.seek(0)
        yield from [*output.read().splitlines(), "", ending]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path)
    parser.add_argument("--model", type=Path, help="a v3-slice file; by default, one is written")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, in the interpreter")
    args = parser.parse_args()
    scale, lines, deadline = "dry" if args.dry_run else "full", [], time.monotonic() + 10
    if args.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
    *machine, _, ending = lines_of(deadline + 60, "machine", scale)
    if ending != "Done":
        sys.exit("\n".join(machine))

    with tempfile.TemporaryDirectory() as folder, args.report.open("w", buffering=1) as report:

        def write(*more: str) -> None:
            lines.extend(more)
            print(*more, sep="\n", flush=True)
            print(*more, sep="\n", file=report)

        model, writer = (args.model or Path(folder, "v3-slice.gguf")).absolute(), None
        if "slice" in args.only and not args.model:  # while the tests run
            writer = start("model", scale, model)
        write(*machine)
        for name, seconds in PARTS.items():
            deadline += seconds * args.patience
            if name in args.only:
                began = time.monotonic()
                if writer and name == "slice":
                    with suppress(subprocess.TimeoutExpired):
                        writer.wait(max(deadline - began, 0))
                    writer.kill()
                *found, ending = lines_of(deadline, name, scale, model)
                took = time.monotonic() - began
                write("", f"## {name.capitalize()}", "", *found, f"{ending} after {took:.0f} s.")
        write("", "## Targets", "", *targets.summary(lines))
    sys.exit(any(line.startswith(("FAILED", "STOPPED")) or "MISSED" in line for line in lines))


if __name__ == "__main__":
    main()
