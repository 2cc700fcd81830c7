import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, Pool
from moeray.kernels.isa import ISAS
from tests.kernels.cases import CPUS


@pytest.fixture(scope="session", params=ISAS)
def ops(request):
    pool = Pool(CPUS[:4], request.param)
    assert pool.isa == request.param, "it failed the start-up check"
    return CpuOps(pool)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
