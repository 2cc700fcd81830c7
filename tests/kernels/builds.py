"""Other builds of the same source: emulated, sanitized and for Arm. Run by `make test-builds`.

Its two workers take two tests each, so the long ones are the first and the third.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.kernels.cases import CPUS

ROOT = Path(__file__).parents[2]
KERNEL_TESTS = [
    f"tests/kernels/test_{name}.py"
    for name in ("types", "products", "experts", "attention", "indexer", "recurrent", "tokenwise")
]
STRESS = f"-DMOERAY_TEST_PROGRAM={ROOT}/tests/kernels/native/stress.cpp"


def run(*command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def build(name, isas, flags, *options):
    folder = ROOT / "build" / name
    definitions = [f"-DMOERAY_ISAS={';'.join(isas)}", f"-DCMAKE_CXX_FLAGS={flags}", *options]
    run("cmake", "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *definitions)
    run("cmake", "--build", folder, "--parallel", str(len(CPUS)))
    return folder


def run_kernel_tests(folder, isas, **environment):
    (module,) = folder.glob("_native*.so")
    command = sys.executable, "-m", "tests.kernels.with_module", module, "-vx", "--capture=sys"
    others = [] if "portable" in isas else ["-k", " or ".join(isas)]
    report = run(*command, *others, *KERNEL_TESTS, **environment)
    for isa in isas:
        assert f"[{isa}-Q4_K] PASSED" in report


def test_newer_instruction_sets_in_emulation():
    isas = [f"{isa}_emulated" for isa in ("avx_vnni", "avx512", "avx512_bf16", "amx")]
    run_kernel_tests(build("emulated", ["portable", *isas], "-O1"), isas)


def test_thread_sanitizer():
    program = build("threads", ["portable"], "-O1 -fsanitize=thread", STRESS) / "test_program"
    # This sanitizer cannot cope with the address randomisation of newer kernels.
    assert run("setarch", "--addr-no-randomize", program) == "passed\n"


def test_address_and_undefined_behaviour_sanitizers():
    isas = ["portable", "avx2"]
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    libraries = [
        run("g++", f"-print-file-name=lib{name}.so").strip() for name in ("asan", "stdc++")
    ]
    run_kernel_tests(
        build("sanitized", isas, flags),
        isas,
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python does not free everything at exit
    )


def test_aarch64_under_qemu():
    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    program = build("aarch64", ["portable"], "-O2", STRESS, *cross) / "test_program"
    assert run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program) == "passed\n"
