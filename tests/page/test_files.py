"""How the page's files are served. These need no browser."""

from pathlib import Path
from urllib.parse import urljoin

import pytest
from starlette.testclient import TestClient

from moeray.cluster.api.app import create_app
from moeray.cluster.api.http.access import Access
from tests.cluster.scripted import CARD, ScriptedServer

FOLDER = Path(__file__).parents[2] / "cluster/page"


@pytest.fixture(scope="module")
def locked():
    with ScriptedServer(api_key="k") as server:
        yield server


def test_the_files_need_no_key_and_come_with_the_policy(locked):
    files = [path for path in FOLDER.rglob("*") if path.is_file()]
    routes = {f"/page/{path.relative_to(FOLDER)}": path for path in files}
    for route, path in (routes | {"/": FOLDER / "index.html"}).items():
        reply = locked.http.get(route)
        assert reply.content == path.read_bytes(), route
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_all_data_needs_the_key(locked):
    for path, methods in (
        locked.http.get("/openapi.json", headers={"x-api-key": "k"}).json()["paths"].items()
    ):
        for method in methods:
            assert locked.http.request(method, path).status_code == (
                200 if path == "/health" else 401
            )


@pytest.mark.parametrize("route", ["/page/%2e%2e/cluster", "/page/%2e%2e/cli.py", "/page/chat"])
def test_nothing_else_is_open_below_them(locked, route):
    assert locked.http.get(route).status_code == 404


def test_a_keyless_server_gives_no_page_to_a_foreign_name(server):
    assert server.http.get("/", headers={"host": "rebound.example"}).status_code == 403


@pytest.mark.parametrize(("root", "path"), [("", "/v1"), ("/llm", "/llm"), ("/llm", "/llm/v1")])
def test_addresses_near_the_page_lead_to_it(locked, root, path):
    client = TestClient(create_app(CARD, locked, Access("k")), root_path=root)
    target = client.get(path, follow_redirects=False).headers["location"]
    assert (
        urljoin(f"https://proxy.example/cut{path}", target) == f"https://proxy.example/cut{root}/"
    )
    assert "<title>moeray</title>" in client.get(path).text
