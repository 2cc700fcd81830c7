import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.running import load, make_threads


@pytest.fixture(scope="package")
def threads():
    return make_threads()


@pytest.fixture(scope="package")
def decoder(threads):
    return lambda path, **options: load(open_checkpoint(path)[0], threads, **options)
