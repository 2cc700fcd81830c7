"""The files in deploy/, with a real Prometheus and a live server. The last test drains it."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, PATIENCE, Server, free_port
from tests.support.oracle import random_tokens

ROOT = Path(__file__).parents[2]
FILES = ROOT / "deploy/monitoring"
PANELS = json.loads((FILES / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
GENERATED = "moeray_generation_tokens_total"
NAMES = re.compile(r"moeray_\w+")
ELSEWHERE = ("moeray_tcp_", "moeray_gpu_")  # only expert hosts and GPUs give these a value


class Prometheus:
    def __init__(self, program, folder, target):
        shutil.copytree(FILES, folder, dirs_exist_ok=True)
        (folder / "api-key").write_text(f"{KEY}\n")
        config = yaml.safe_load((file := folder / "prometheus.yaml").read_text())
        [job] = config["scrape_configs"]
        job |= {"scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        file.write_text(yaml.safe_dump(config | {"global": {"evaluation_interval": "1s"}}))
        self._at = ""  # now
        self._target, address = target, f"127.0.0.1:{free_port()}"
        self._http = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False)
        flags = [f"--config.file={file}", f"--storage.tsdb.path={folder / 'data'}"]
        self.process = subprocess.Popen([program, *flags, f"--web.listen-address={address}"])

    def get(self, path, **parameters):
        return self._http.get(path, params=parameters).raise_for_status().json()["data"]

    def values(self, query):
        """With the dashboard's variables filled in. NaN, as from 0 / 0, is no data."""
        query = query.replace("$instance", self._target).replace("$__rate_interval", "5m")
        rows = self.get("query", query=query, time=self._at)["result"]
        return list(filter(math.isfinite, (float(row["value"][1]) for row in rows)))

    def settle(self, tokens):
        """Keep to a scrape that has these tokens. On a busy machine, some miss a worker."""
        whole = "count(moeray_worker_resident_memory_bytes) == count(moeray_worker_up)"
        query = f"timestamp(moeray_healthy) and on () {whole} and on () {GENERATED} == {tokens}"
        self._at = ""
        [self._at] = eventually(lambda: self.values(query))


@pytest.fixture(scope="module")
def pair(tool, models, tmp_path_factory):
    program, folder = tool("prometheus"), tmp_path_factory.mktemp("monitoring")
    flags = "--expert-workers", 1, "--drain-timeout", PATIENCE, "--context-shift", 4
    with Server(models.folder("v3"), folder, *flags) as server:
        prometheus = Prometheus(program, folder / "prometheus", f"127.0.0.1:{server.port}")
        try:
            server.ready()
            prometheus.settle(0)
            for _ in range(2):  # the second finds the first's prefix, and both repeat a token
                server.complete(random_tokens(200, 100), 16, logit_bias={"5": 100})
            prometheus.settle(32)
            yield server, prometheus
        finally:
            prometheus.process.kill()
            prometheus.process.wait()


def test_every_query_of_the_dashboard_has_data(pair):
    _, prometheus = pair
    assert [query for query in QUERIES if not prometheus.values(query)] == []


def test_the_dashboard_and_the_alerts_name_real_metrics(pair):
    """`or vector(0)` would hide a wrong name, and so does an alert that never fires."""
    server, prometheus = pair
    named = set(NAMES.findall(" ".join([*QUERIES, (FILES / "alerts.yaml").read_text()])))
    for name in named - set(prometheus.get("label/__name__/values")):
        assert name.startswith(ELSEWHERE) and f"# TYPE {name} " in server.http.get("/metrics").text


def test_the_dashboard_sees_where_time_and_tokens_went(pair):
    _, prometheus = pair
    legends = {t["legendFormat"]: t["expr"] for panel in PANELS for t in panel.get("targets", ())}
    for legend in ("experts", "transport", "idle", "KV pool", "computed"):
        [share] = prometheus.values(legends[legend])
        assert 0 < share < 1, legend
    assert prometheus.values("moeray_inter_token_latency_seconds_count") == [2 * 15]


def test_the_rules_run_and_find_nothing_wrong(pair):
    _, prometheus = pair
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert prometheus.values("moeray_healthy") == [1]
    eventually(lambda: not prometheus.get("alerts")["alerts"])


def test_the_docs_list_every_metric(pair):
    text = pair[0].http.get("/metrics").text
    docs = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE moeray_(\w+)", text, re.MULTILINE)
    assert names and [name for name in names if f"`{name}`" not in docs] == []


def test_the_drain_script_waits_for_a_stream_and_admits_no_other(pair):
    server, _ = pair
    # In the server's own environment, which finds its Ray and keeps Ray from calling out.
    [raylet] = [process for process in server.processes() if process.name() == "raylet"]
    command = [sys.executable, ROOT / "deploy/drain.py"]
    with server.complete([1, 2, 3], 1_000_000, stream=True):  # endless, by context shift
        script = subprocess.Popen(command, env=raylet.environ())
        eventually(lambda: server.http.get("/health").status_code == 503, PATIENCE)
        assert server.http.post("/v1/completions", json={"prompt": [1]}).status_code == 503
        generated = server.metric("generation_tokens_total")
        eventually(lambda: server.metric("generation_tokens_total") > generated + 50)
        assert script.poll() is None
    assert script.wait(PATIENCE) == 0
