"""What can be told from the Dockerfile without building it."""

import re
from pathlib import Path

from moeray.cluster.embedded.environment import PRIVATE, UNDISTURBED

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
FINAL_STAGE = DOCKERFILE.rpartition("\nFROM ")[2].replace("\\\n", "")


def test_ray_start_gets_the_launchers_switches():
    lines = re.findall(r"^ENV (.*)", FINAL_STAGE, re.MULTILINE)
    baked = dict(pair.split("=") for pair in " ".join(lines).split())
    silent = {name: value for name, value in PRIVATE.items() if "USAGE_STATS" in name}
    assert silent and (silent | UNDISTURBED).items() <= baked.items()
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in baked  # no other host could join
    assert f"echo '{{}}' >{baked['HOME']}/ray_bootstrap_config.yaml" in FINAL_STAGE


def test_the_build_context_has_every_package():
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    linked = {link.resolve().name for link in (ROOT / "src/moeray").iterdir() if link.is_symlink()}
    assert linked and linked <= set(kept)
    assert all((ROOT / path).exists() for path in kept)


def test_both_images_have_one_python():
    cpu, cuda = re.findall(r"^FROM \S*ubuntu:?([\d.]+) AS (?:cpu|cuda)$", DOCKERFILE, re.MULTILINE)
    assert cpu == cuda


def test_compiled_gpu_kernels_go_to_the_caches_volume():
    for name in ("TRITON_HOME", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"):
        assert f" {name}=/var/cache/moeray" in FINAL_STAGE
