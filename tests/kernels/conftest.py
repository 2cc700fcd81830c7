import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.isa import ISAS
from tests.kernels.cases import CPUS


@pytest.fixture(scope="session", params=ISAS)
def ops(request):
    threads = ThreadPool(CPUS[:4], request.param)
    assert threads.isa == request.param, "it failed the start-up check"
    return CpuOps(threads)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
