"""The product as users install it. Slow, so `make test-install` runs it, and `make test` not.

Nothing here reads constraints.txt: pip takes the newest release in each of our ranges.
"""

import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from moeray.kernels.isa import ISAS
from tests.e2e import server
from tests.e2e.checks import assert_serves_right

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def wheel(folder):
    """Built from the source archive, so that this checks that too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    """Of the last commit."""
    return f"git+{ROOT.as_uri()}"


def pip(folder, *args):
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", *args], check=True)


@pytest.fixture(scope="module")
def shared_build(tmp_path_factory):
    """Variables with which a second build reuses the first one's objects, if there is a ccache."""
    if not shutil.which("ccache"):
        return {}
    root = tmp_path_factory.mktemp("builds")
    return {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": root / "ccache",
        # Each build then names the sources by the same relative paths.
        "CCACHE_BASEDIR": root,
        "TMPDIR": root,
        "SKBUILD_BUILD_DIR": "build",
    }


@pytest.fixture(scope="module", params=[wheel, git_url])
def installed(request, tmp_path_factory, shared_build):
    """A folder outside the checkout, with an environment whose `moeray` the servers now run."""
    folder = tmp_path_factory.mktemp("installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("PYTHONPATH", "PIP_CONSTRAINT", "CMAKE_ARGS"):
            patch.delenv(name, raising=False)
        venv.create("venv", with_pip=True)
        with patch.context() as building:
            for name, value in shared_build.items():
                building.setenv(name, str(value))
            pip(folder, "--no-compile", request.param(folder))
        patch.setattr(server, "COMMAND", [folder / "venv/bin/moeray"])
        yield folder


def test_it_serves_granite_on_this_cpus_best_kernels(installed, granite, tmp_path):
    with server.Server(granite, tmp_path, "--max-context", 2048) as running:
        question = {"role": "user", "content": "What is the capital of France? Answer in one word."}
        reply = running.ready().client.chat.completions.create(
            model=server.NAME, messages=[question], temperature=0, max_tokens=20
        )
        assert "Paris" in reply.choices[0].message.content
        computing = [w for w in running.workers().values() if w["role"] in ("attention", "expert")]
        assert {worker["isa"] for worker in computing} == {ISAS[0]}
    assert ISAS[0] != "portable" or "avx2" not in Path("/proc/cpuinfo").read_text()


def test_it_serves_a_gguf_as_transformers_would(installed, models, tmp_path):
    with server.Server(models.gguf("v3"), tmp_path) as running:
        assert_serves_right(running.ready(), models.reference("v3"))


def test_it_has_every_file_of_the_page(installed):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*")}

    [own] = installed.glob("venv/lib/*/site-packages/moeray/cluster/page")
    assert files(own) == files(ROOT / "cluster/page")


def test_a_gpu_needs_the_extra(installed, models):
    assert not list(installed.glob("venv/lib/*/site-packages/torch"))
    said = server.one_message("serve", models.gguf("v3"), "--device", "cuda")
    assert "torch, triton, nvidia-ml-py" in said and "[gpu]" in said


def test_every_extra_resolves(installed):
    if not (built := next(installed.glob("*.whl"), None)):
        pytest.skip("the wheel has the same requirements")
    pip(installed, "--upgrade", "pip")  # a recent one fetches only metadata, if the index has it
    pip(installed, "--dry-run", f"{built}[{','.join(EXTRAS)}]")
