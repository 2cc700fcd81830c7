import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.running import load, make_pool


@pytest.fixture(scope="package")
def pool():
    return make_pool()


@pytest.fixture(scope="package")
def decoder(pool):
    return lambda path, **options: load(open_checkpoint(path)[0], pool, **options)
