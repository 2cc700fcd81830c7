from pathlib import Path

import pytest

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
