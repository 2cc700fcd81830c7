"""What a browser, a proxy and a plain client get, with the headers that each sends."""

import anthropic
import httpx
import openai
import pytest
from starlette.testclient import TestClient

from moeray.cluster.api.app import create_app
from moeray.cluster.api.http.access import Access
from moeray.cluster.settings import Settings
from tests.cluster.scripted import CARD, ScriptedServer

APP = "https://app.example"
PROMPT = b'{"prompt": "a"}'


def access(**flags):
    return Access.of(Settings(model="m", **{"api_key": None} | flags))


def post(server, **headers):
    """As a form or a `fetch` without a preflight can."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["content-type"] = "text/plain"
    return server.http.post("/v1/completions", content=PROMPT, headers=headers)


def refusal(reply):
    assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
    return reply.json()["error"]


@pytest.fixture(scope="module")
def admitting():
    origins = ["HTTPS://App.Example:443/", "chrome-extension://abc", "file://"]
    with ScriptedServer(api_key="k", access=access(api_key="k", allow_origin=origins)) as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    ["https://other.example", "null", "", "http://localhost:3000", "http://127.0.0.1", "{}0"],
)
def test_a_foreign_origin_reaches_nothing(scripted, origin):
    error = refusal(post(scripted, origin=origin.format(scripted.url)))
    assert error["code"] == "origin_not_allowed" and "--allow-origin" in error["message"]
    assert scripted.engine.requests.empty()


@pytest.mark.parametrize("header", ["origin", "host"])
def test_every_route_is_guarded(scripted, header):
    for path, methods in scripted.http.get("/openapi.json").json()["paths"].items():
        for method in (*methods, "options"):
            reply = scripted.http.request(method, path, headers={header: "other.example"})
            assert reply.status_code == 403, (method, path)


@pytest.mark.parametrize(
    ("site", "mode", "status"),
    [
        ("cross-site", "no-cors", 403),  # an image or a script
        ("same-site", "no-cors", 403),
        ("same-origin", "no-cors", 200),
        ("none", "navigate", 200),
        ("cross-site", "navigate", 200),  # a link
        ("cross-site", "cors", 200),  # a desktop app that has web security off
    ],
)
def test_a_browser_that_sends_no_origin_still_says_where_it_is(scripted, site, mode, status):
    headers = {"sec-fetch-site": site, "sec-fetch-mode": mode}
    assert scripted.http.get("/v1/models", headers=headers).status_code == status


def test_its_own_origin_and_clients_without_one_are_served(scripted):
    assert post(scripted).status_code == 200
    assert post(scripted, sec_fetch_mode="cors").status_code == 200  # Node's `fetch`
    assert post(scripted, origin=scripted.url).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        "rebound.example:8000",
        "localhost.example",
        "127.0.0.1.example",
        "notlocalhost",
        "a@localhost",
    ],
)
def test_a_keyless_server_answers_to_no_foreign_name(scripted, host):
    for headers in ({}, {"origin": f"http://{host}", "sec_fetch_site": "same-origin"}):
        error = refusal(post(scripted, host=host, **headers))
        assert error["code"] == "host_not_allowed"
        assert "--api-key" in error["message"] and "--allow-origin" in error["message"]


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LocalHost.:9",
        "llm.localhost",
        "[::1]:9",
        "0.0.0.0:9",
        "host.docker.internal:9",
    ],
)
def test_local_names_and_forwarded_ports_are_served(scripted, host):
    assert post(scripted, host=host).status_code == 200


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ({"api_key": "k"}, 200),
        ({"allow_origin": "https://llm.example"}, 200),
        ({"allow_origin": "*"}, 200),
        ({"host": "0.0.0.0", "no_api_key": True}, 200),
        ({"allow_origin": APP}, 403),
        ({"no_api_key": True}, 403),
    ],
)
def test_behind_a_reverse_proxy(flags, status):
    with ScriptedServer(access=access(**flags)) as server:
        for headers in ({}, {"origin": "https://llm.example"}):
            assert post(server, host="llm.example", x_api_key="k", **headers).status_code == status


@pytest.mark.parametrize(("no_api_key", "status"), [(False, 403), (True, 200)])
def test_a_listener_that_the_settings_do_not_know_opens_nothing(scripted, no_api_key, status):
    app = create_app(CARD, scripted, access(no_api_key=no_api_key))
    in_process = TestClient(app, base_url="http://192.0.2.1")
    assert in_process.get("/v1/models", headers={"host": "localhost"}).status_code == status


def test_a_refused_page_gets_anthropics_type_of_error(scripted):
    refusal = scripted.http.post("/v1/messages", headers={"origin": "https://other.example"})
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (403, "permission_error")


def test_probes_need_no_key_below_a_route_prefix(scripted):
    app = create_app(CARD, scripted, access(api_key="k"))
    in_process = TestClient(app, root_path="/llm")
    assert in_process.get("/llm/health").status_code == 200
    assert in_process.get("/llm/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("key", "site", "status"),
    [("k", "same-origin", 200), ("k", "same-site", 403), (None, "same-origin", 403)],
)
def test_behind_a_proxy_that_rewrites_the_host_our_page_needs_a_key(key, site, status):
    with ScriptedServer(api_key=key) as server:
        assert post(server, origin=APP, sec_fetch_site=site, x_api_key="k").status_code == status


def test_a_key_does_not_admit_a_foreign_page(admitting):
    refusal(post(admitting, origin="https://other.example", x_api_key="k"))
    refusal(post(admitting, origin=f"{APP}.other.example", x_api_key="k"))
    for client, kind in ((admitting.client, openai), (admitting.anthropic, anthropic)):
        with pytest.raises(kind.PermissionDeniedError, match="--allow-origin"):
            client.models.list(extra_headers={"origin": "null"})


@pytest.mark.parametrize(
    "origin", [APP, "chrome-extension://abc", "file://", "https://other.example"]
)
def test_a_preflight_needs_no_key_and_allows_the_clients_headers(admitting, origin):
    sent = {*admitting.client.default_headers, *admitting.anthropic.default_headers}
    asked = {
        "origin": origin,
        "access-control-request-method": "DELETE",
        "access-control-request-headers": ",".join(sorted(sent)).lower(),
        "access-control-request-private-network": "true",
    }
    reply = admitting.http.options("/cache", headers=asked)
    if "other" in origin:
        refusal(reply)
        return
    assert reply.is_success and reply.headers["access-control-allow-origin"] == origin
    assert "DELETE" in reply.headers["access-control-allow-methods"]
    assert reply.headers["access-control-allow-headers"] == asked["access-control-request-headers"]


def test_an_admitted_page_can_read_replies_errors_and_their_ids(admitting, monkeypatch):
    monkeypatch.setattr(admitting, "reports", lambda: 1 / 0)
    headers = {"origin": APP, "x-api-key": "k", "connection": "close"}
    with httpx.Client(base_url=admitting.url, headers=headers, trust_env=False) as page:
        replies = [
            page.post("/v1/completions", json={"prompt": "a", "stream": True}),
            page.post("/v1/completions", content=b"{"),
            page.get("/v1/models", headers={"x-api-key": "wrong"}),
            page.get("/absent"),
            page.get("/cluster"),
        ]
    assert [reply.status_code for reply in replies] == [200, 400, 401, 404, 500]
    for reply in replies:
        assert reply.headers["access-control-allow-origin"] == APP
        assert "x-request-id" in reply.headers["access-control-expose-headers"]
        assert len(reply.headers.get_list("x-request-id")) == 1
