import logging
import platform
import re
import subprocess
from collections import defaultdict

import pytest

from moeray.kernels import _native, isa

# What gives each kind of instruction away in a disassembly.
MARKS = {
    "avx": r"\tv[a-z]|%ymm",
    "vex vnni": r"\{vex\} vpdpbusd",
    "evex": r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\tvpdpbusd|\tvpternlog",
    "bf16": r"vdpbf16ps|vcvtne2ps2bf16",
    "tiles": r"%tmm|ldtilecfg",
}
ALLOWED = {
    "elsewhere": set(),
    "portable": set(),
    "avx2": {"avx"},
    "avx_vnni": {"avx", "vex vnni"},
    "avx512": {"avx", "evex"},
    "avx512_bf16": {"avx", "evex", "bf16"},
    "amx": {"avx", "evex", "bf16", "tiles"},
}
NEEDED = {
    "avx2": ["vpmaddubsw", "vfmadd"],
    "avx_vnni": ["{vex} vpdpbusd"],
    "avx512": ["vpdpbusd %zmm"],
    "avx512_bf16": ["vdpbf16ps"],
    "amx": ["ldtilecfg", "tdpbf16ps", "tdpbsud", "tdpbssd"],
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several")
def test_each_instruction_set_holds_its_instructions_and_no_newer_ones():
    command = ["objdump", "-d", "--no-show-raw-insn", _native.__file__]
    code = defaultdict(list)
    for function in subprocess.check_output(command, text=True).split("\n\n"):
        owner = re.match(rf"\w+ <_Z+NK?6moeray\d+({'|'.join(ALLOWED)})\d", function)
        code[owner[1] if owner else "elsewhere"].append(function)
    assert code.keys() == ALLOWED.keys()
    for name, functions in code.items():
        text = "\n".join(functions)
        assert {mark for mark in MARKS if re.search(MARKS[mark], text)} == ALLOWED[name], name
        for instruction in NEEDED.get(name, []):
            assert instruction in text, name


@pytest.mark.skipif(len(isa.ISAS) < 2, reason="there is nothing to step down from")
def test_wrong_kernels_are_reported_and_not_used(monkeypatch, caplog):
    honest = isa.sample_results

    def faulty(name):
        results = honest(name)
        if name == isa.ISAS[0]:
            results["Q6_K"][7] *= 1.1
        return results

    monkeypatch.setattr(isa, "sample_results", faulty)
    with caplog.at_level(logging.ERROR):
        assert isa.trusted_isa.__wrapped__(None) == isa.ISAS[1]
    assert f"The {isa.ISAS[0]} kernels give WRONG RESULTS on this CPU, for Q6_K." in caplog.text


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"cannot run sse9\. Choose one of: .*portable"):
        isa.trusted_isa("sse9")
