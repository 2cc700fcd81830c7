import pytest

from tests.cluster.api.cards import QWEN
from tests.cluster.api.clients import CLIENTS


@pytest.fixture
def thinker(scripted_server):
    """A scripted model whose template opens a thought, and has tools."""
    return scripted_server(QWEN)


@pytest.fixture(params=CLIENTS, ids=lambda kind: kind.__name__)
def api(request):
    return request.param
