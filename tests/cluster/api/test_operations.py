import logging

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moeray.cluster.planning.config import prepare
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.kernels.gpu.backend import Backend
from tests.cluster.scripted import CARD, ScriptedServer, eventually, openai_client


@pytest.mark.parametrize(("role", "code"), [("cache", 200), ("expert", 503), ("attention", 503)])
def test_health_says_whether_requests_can_be_served(scripted, role, code):
    assert scripted.http.get("/health").json() == {"status": "ok", "degraded": []}
    scripted.statuses[role] = Status("loading", progress=0.25)
    response = scripted.http.get("/health")
    [late] = response.json()["degraded"]
    assert (response.status_code, late["progress"]) == (code, 0.25)
    assert late["name"].startswith(role)
    assert scripted.http.head("/health").status_code == code


def test_a_probe_may_allow_for_a_load_that_advances(monkeypatch):
    with ScriptedServer() as server:

        def probe(progress):
            server.statuses["expert"] = Status("loading", progress=progress)
            return server.http.get(
                "/health?allow_loading=true", headers={"x-api-key": ""}
            ).status_code

        assert [probe(0), probe(0.25), probe(0.25)] == [503, 200, 200]
        monkeypatch.setattr("moeray.cluster.api.routes.operations.ADVANCING_SECONDS", 0)
        assert probe(0.25) == 503


def test_cluster_keeps_a_workers_address_secret(scripted):
    scripted.statuses["attention"] = Status("ready", 7, address="sesame")
    response = scripted.http.get("/cluster")
    assert response.json()["workers"][1]["pid"] == 7
    assert "sesame" not in response.text


def test_cluster_says_which_attention_runs(scripted):
    backend = Backend("triton", "No /caf\udce9/nvcc.", "Install it.", fallback=True)
    scripted.statuses["attention"] = Status("ready", attention=(backend,))
    shown = scripted.http.get("/cluster").json()["workers"][1]["attention"]
    assert shown == [{"kernels": "triton", "reason": "No /caf?/nvcc.", "remedy": "Install it."}]


def test_metrics_count_requests():
    with ScriptedServer() as server:
        for max_tokens in (1, 1, 9):
            server.client.completions.create(model=CARD.name, prompt="a", max_tokens=max_tokens)
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {CARD.name}
    found = {
        (s.name, s.labels.get("finished_reason") or s.labels.get("worker")): s.value
        for s in samples
    }
    assert found["moeray_request_success_total", "length"] == 2
    assert found["moeray_request_generation_tokens_sum", None] == 5
    assert found["moeray_time_to_first_token_seconds_count", None] == 3
    assert found["moeray_steps_total", "attention-0"] == 3


def test_the_key_guards_everything_but_health():
    with ScriptedServer(api_key="sesame") as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/metrics", "/cluster", "/v1/models", "/openapi.json"):
            assert server.http.get(path).status_code == 401
            assert server.http.get(path, headers={"x-api-key": b"\xff"}).status_code == 401
            assert server.http.get(path, headers={"x-api-key": "sesame"}).status_code == 200
        paths = server.http.get("/openapi.json", headers={"x-api-key": "sesame"}).json()["paths"]
        assert {"/v1/messages", "/v1/responses", "/tokenize", "/cache"} <= paths.keys()
        for path in paths.keys() - {"/health"}:
            for method in paths[path]:
                assert server.http.request(method, path).status_code == 401, (method, path)
        assert server.client.completions.create(model=CARD.name, prompt="a").choices[0].text
        with pytest.raises(openai.AuthenticationError):
            openai_client(server.url, "sesam").completions.create(model=CARD.name, prompt="a")


@pytest.mark.parametrize(
    ("host", "key", "warned"),
    [("0.0.0.0", None, True), ("0.0.0.0", "sesame", False), ("127.0.0.1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_is_pointed_out(models, host, key, warned):
    settings = Settings(model=str(models.folder("v2")), host=host, api_key=key)
    notices = prepare(settings, memory=10**10).notices
    assert any("--api-key" in notice for notice in notices) == warned


def test_each_request_has_one_line_in_the_log_and_no_prompt(scripted, caplog):
    caplog.set_level(logging.INFO, "moeray.requests")
    scripted.http.get("/health")
    reply = scripted.http.post("/v1/completions", json={"prompt": "marmalade", "n": 2})
    scripted.http.post("/v1/completions", json={"prompt": "marmalade", "model": "jam"})
    eventually(lambda: " 404 " in caplog.text)
    served, refused = caplog.messages[-2:]
    id, prompt = reply.headers["x-request-id"], reply.json()["usage"]["prompt_tokens"]
    assert id in reply.json()["id"]
    assert served.startswith(
        f"POST /v1/completions 200 id={id} worker=attention-0 prompt={prompt} cached=1 output=6 "
        "finish=stop first_token="
    )
    assert refused.startswith("POST /v1/completions 404 id=") and " total=" in refused
    assert "error=\"The model 'jam' is not served here." in refused
    assert "marmalade" not in caplog.text and "/health" not in caplog.text


def test_an_unexpected_failure_can_be_found_in_the_log_by_its_id(scripted, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "moeray.requests")
    monkeypatch.setattr(scripted, "reports", lambda: 1 / 0)
    reply = scripted.http.get("/cluster", headers={"connection": "close"})
    assert reply.status_code == 500
    assert f"GET /cluster 500 id={reply.headers['x-request-id']}" in caplog.text
