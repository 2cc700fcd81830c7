import pytest

from tests.cluster.api.cards import QWEN
from tests.cluster.api.clients import CLIENTS
from tests.cluster.scripted import ScriptedServer


@pytest.fixture(scope="session")
def _thinker():
    with ScriptedServer(QWEN) as server:
        yield server


@pytest.fixture
def thinker(_thinker):
    """A scripted model whose template opens a thought, and has tools."""
    _thinker.reset()
    return _thinker


@pytest.fixture(params=CLIENTS, ids=lambda kind: kind.__name__)
def api(request):
    return request.param
