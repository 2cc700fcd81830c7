"""Imports run one way. Each row may use the rows below it, and not its neighbours."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROWS = {
    "": ["cluster", "workers", "kernels"],
    "cluster": [
        "cli",
        "commands",
        "bench verify",
        "embedded",
        "application",
        "roles",
        "planning",
        "api",
        "routing",
        "hosts logs redeploy",
        "channels",
        "cache status settings",
        "fields",
        "text",
        "exits offload placement saved_text terminal values",
    ],
    "cluster/api": [
        "app",
        "routes",
        "anthropic responses infill",
        "openai http",
        "generation",
        "images",
        "requests",
        "backend errors metrics model order",
    ],
    "workers": [
        "load",
        "speculation gpu",
        "engine planning",
        "experts vision",
        "checkpoints",
        "models machine",
        "spec errors",
    ],
    "kernels": ["ceilings gpu", "cpu", "isa", "ops kv", "matrix activation", "_native"],
    "kernels/csrc": [
        "bindings targets",
        "attention",
        "transport paging recurrent tokenwise loops isa",
        "weights",
        "core",
    ],
}


def imported(path):
    """As paths from the root, wherever in the file the import stands."""
    if path.suffix != ".py":
        return [
            f"kernels/csrc/{name}" for name in re.findall(r'#include "(\w+/.+)"', path.read_text())
        ]
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return [name.removeprefix("moeray.").replace(".", "/") for name in names]


def sources(folder):
    suffixes = (".h", ".cpp") if "csrc" in folder else (".py",)
    tops = [ROOT / folder] if folder else [ROOT / name for name in ROWS[""]]
    return [path for top in tops for path in top.rglob("*") if path.suffix in suffixes]


@pytest.mark.parametrize("folder", ROWS)
def test_imports_run_one_way(folder):
    depth = {room: at for at, row in enumerate(ROWS[folder]) for room in row.split()}

    def room_of(name):
        return Path(name).relative_to(folder).parts[0].partition(".")[0]

    backwards, checked = [], 0
    for path in sources(folder):
        if (own := room_of(path.relative_to(ROOT))) == "__init__":
            continue
        assert own in depth, f"Give {own} a row."
        for name in imported(path):
            if Path(name).is_relative_to(folder) and (other := room_of(name)) in depth:
                checked += 1
                if other != own and depth[other] <= depth[own]:
                    backwards.append(f"{path.relative_to(ROOT)} imports {name}")
    assert checked and backwards == []


def test_only_the_cluster_imports_ray():
    paths = [*sources("workers"), *sources("kernels")]
    assert [p for p in paths if any(name.split("/")[0] == "ray" for name in imported(p))] == []
