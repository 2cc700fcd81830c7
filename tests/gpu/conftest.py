"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

if not find_spec("triton"):  # it has no wheels for macOS
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from tests.gpu.interpreter import hasten_interpreter

    hasten_interpreter()
    return torch.device("cpu")


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def ops(device):
    from moeray.kernels.gpu.ops import CudaOps

    return CudaOps(device, scratch_bytes=8 << 20, graph_tokens=0, flashinfer=False)


@pytest.fixture
def few_programs(device, monkeypatch):
    """The interpreter's time goes by the count of programs, whatever their size."""
    if device.type == "cpu":
        monkeypatch.setattr("moeray.kernels.gpu.stack.PROGRAMS", 1)
        monkeypatch.setattr("moeray.kernels.gpu.softmax.PROGRAMS", 1)


@pytest.fixture
def random(device):
    """Makes seeded normal tensors on the device."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A V3 that is small enough for the interpreter: its folder, and the model itself."""
    from tests.gpu.rig import save_tiny

    return save_tiny("v3", tmp_path_factory.mktemp("v3"))
