"""What pyproject.toml lets pip choose."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
NEEDED, EXTRAS = PROJECT["project"]["dependencies"], PROJECT["project"]["optional-dependencies"]


def by_name(*lists):
    found = (Requirement(line) for lines in lists for line in lines)
    return [(canonicalize_name(each.name), each.specifier) for each in found]


def imported(*folders):
    """The packages whose modules these folders import."""
    modules = set()
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, "moeray", "tests", "benchmarks"}
    owners = packages_distributions()
    owners |= {"flashinfer": ["flashinfer-python"], "pynvml": ["nvidia-ml-py"]}  # may be absent
    return {canonicalize_name(owners.get(module, [module])[0]) for module in modules}


def test_every_range_starts_at_the_tested_release_and_ends_before_a_breaking_one():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {
        name: Version(pin.version)
        for name, (pin,) in by_name(line for line in lines if not line.startswith("#"))
    }
    for name, allowed in by_name(PROJECT["build-system"]["requires"], NEEDED, *EXTRAS.values()):
        bounds = {bound.operator: Version(bound.version) for bound in allowed}
        assert bounds.keys() == {">=", "<"}, name
        floor = bounds[">="]
        assert name == "triton" or floor == pins[name], name  # torch chooses its Triton
        by_minor = floor.major == 0 or name == "ray"
        breaking = f"{floor.major}.{floor.minor + 1}" if by_minor else f"{floor.major + 1}"
        assert floor < bounds["<"] <= Version(breaking), name


def test_whatever_is_imported_has_a_range_of_its_own():
    source = imported("cluster", "workers", "kernels")
    assert "ray" in source and source <= dict(by_name(NEEDED, EXTRAS["gpu"])).keys()
    tested = dict(by_name(NEEDED, EXTRAS["dev"])).keys()
    assert imported("tests") - tested <= {"flashinfer-python"}
