import pytest

from moeray.cluster.text import Tokenizer
from moeray.workers.checkpoints.open import open_checkpoint


@pytest.fixture(scope="package")
def tokenizer(granite):
    return Tokenizer(open_checkpoint(granite)[1])
