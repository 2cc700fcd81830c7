import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.vision.tower import Tower
from tests.kernels.cases import CPUS


@pytest.fixture(scope="session")
def tower_of():
    def make(path, cpus=CPUS[:2], **options):
        checkpoint, threads = open_checkpoint(path)[0], ThreadPool(cpus, **options)
        assert checkpoint.spec.vision, checkpoint.spec.why_no_vision
        return Tower(checkpoint, CpuOps(threads), threads)

    return make
