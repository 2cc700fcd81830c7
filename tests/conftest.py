import gc
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

HAS_GPU = Path("/dev/nvidiactl").exists()
MOST_WORKERS = 8
WORKER_BYTES = 7 << 30  # the real model in float32, or a server of it

# Triton reads this on import, which transformers may cause long before the GPU tests.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # spares torch most of its page faults

if worker := os.getenv("PYTEST_XDIST_WORKER"):
    cpus, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    # The threads of torch and NumPy spin while they wait, on cores that another worker needs.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(cpus) // workers)))
    # Tests pin their threads to the first cores that they may use, so parallel ones get their own.
    if len(cpus) >= 2 * workers:
        os.sched_setaffinity(0, cpus[int(worker.removeprefix("gw")) % workers :: workers])

# The fixtures import torch themselves, so tests that need no model start quickly.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.models import Models

    # Every test that uses a model thereby covers such paths.
    return Models(tmp_path_factory.mktemp("models") / "modèles de test")


@pytest.fixture(scope="session")
def granite() -> Path:
    """The real model's folder, downloaded on first use."""
    from moeray.workers.checkpoints.hub import resolve
    from tests.support.models import GRANITE

    return resolve(GRANITE)


@pytest.fixture(scope="session")
def smollm() -> Path:
    """A real dense model's folder."""
    from moeray.workers.checkpoints.hub import resolve
    from tests.support.models import SMOLLM

    return resolve(SMOLLM)


@pytest.fixture(scope="session")
def scripted_server():
    """Gives each card's own `ScriptedServer`, reset."""
    from tests.cluster.scripted import CARD, ScriptedServer

    servers = {}

    def shared(card=CARD):
        if id(card) not in servers:
            servers[id(card)] = stack.enter_context(ScriptedServer(card))
        servers[id(card)].reset()
        return servers[id(card)]

    with ExitStack() as stack:
        yield shared


@pytest.fixture
def scripted(scripted_server):
    return scripted_server()


def pytest_addoption(parser):
    parser.addoption("--llama-cpp", type=Path, help="llama.cpp's source, built or not")
    parser.addoption("--long-context", type=int, default=16_384, help="the long test's tokens")
    parser.addoption("--kuberay-crd", type=Path, help="KubeRay's ray.io_rayservices.yaml")
    parser.addoption("--nvcc", metavar="ARCH", help="compile FlashInfer's modules, as for 8.9")
    parser.addoption("--require-tools", action="store_true", help="fail if a tool is missing")


def pytest_configure(config):
    config.addinivalue_line("markers", "device: runs on a GPU if there is one")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two cores each where there are enough. Tests on a GPU measure it, so they run alone."""
    if HAS_GPU:
        return 0
    from moeray.workers.machine.memory import available_bytes

    cores, memory = len(os.sched_getaffinity(0)), available_bytes()
    workers = min(cores, max(2, cores // 2), memory // WORKER_BYTES, MOST_WORKERS)
    return workers if workers > 1 else 0


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that has been imported


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker(pytest.mark.device)
    if "tool" in item.fixturenames:
        item.add_marker(pytest.mark.tools)
    if "llama_cpp" in item.fixturenames:
        item.add_marker(pytest.mark.llama_cpp)


@pytest.fixture(scope="session")
def tool(request):
    """Finds a program that pip does not install."""
    give_up = pytest.fail if request.config.getoption("--require-tools") else pytest.skip
    return lambda name: shutil.which(name) or give_up(f"needs {name} on PATH")


@pytest.fixture(scope="session")
def llama_cpp(request):
    from tests.support.llama_cpp import LlamaCpp

    if (checkout := request.config.getoption("--llama-cpp")) is None:
        pytest.skip("needs --llama-cpp=CHECKOUT")
    return LlamaCpp(checkout)
