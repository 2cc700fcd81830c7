import pytest


@pytest.fixture(scope="session")
def _scripted_server():
    from tests.cluster.scripted import ScriptedServer

    with ScriptedServer() as server:
        yield server


@pytest.fixture
def scripted(_scripted_server):
    _scripted_server.reset()
    return _scripted_server
