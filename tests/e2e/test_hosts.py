"""`serve deploy` of the configs in deploy/, on three Ray nodes. Each test leaves them whole."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from moeray.cluster.roles.worker import FIND_SECONDS
from moeray.kernels.isa import INVARIANT_ISAS
from tests.cluster.scripted import eventually
from tests.e2e.checks import assert_serves_right
from tests.e2e.disturbance import reply, under_load
from tests.e2e.network import Network
from tests.e2e.server import KEY, NAME, PATIENCE, Service

DEPLOY = Path(__file__).parents[2] / "deploy"
EXPERTS = 16

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]


class Deployed(Service):
    def __init__(self, network, model):
        super().__init__(8000)
        self.network, self._model = network, str(model)

    def deploy(self, file, hosts=(), **args):
        """`hosts` gives the further arguments of the expert host on each node."""
        config = yaml.safe_load((DEPLOY / file).read_text())
        main, *examples = config["applications"]
        own = {"cache_dir": str(self.network.home / "cache"), "served_model_name": NAME}
        main["args"] |= {"model": self._model, "threads": 1, **own, **args}
        config["applications"] = [main]
        for node in hosts:
            given = {"model": self._model, "node": node, "threads": 1, "memory_bandwidth": 10}
            entry = {"name": f"experts-{node}", "args": given | hosts[node]}
            config["applications"].append(examples[0] | entry)
        self.network.deploy(config)

    def health(self):
        try:
            return self.http.get("/health").json()["status"]
        except httpx.TransportError:
            return None

    def shares(self):
        """How many experts the workers of each expert host hold."""
        hosted = (worker for name, worker in self.workers().items() if "/" in name)
        return {(worker["host"], len(worker["experts"] or ())) for worker in hosted}

    def settle(self, **shares):
        wanted = {(self.network.addresses[node], count) for node, count in shares.items()}
        eventually(lambda: self.shares() == wanted and self.health() == "ok", PATIENCE)

    def pids(self):
        return {name: worker["pid"] for name, worker in self.workers().items()}


@pytest.fixture(scope="module")
def cluster(models):
    model = models.folder("v3")
    with Network(["a", "b"]) as network, network.entered():
        yield Deployed(network, model)


def test_a_key_in_the_deploying_shell_alone_opens_no_server(cluster, models):
    """Serve's proxy listens on every address, unless a config says otherwise."""
    args = {"model": str(models.folder("v3")), "host": "127.0.0.1", "port": 8001}
    config = {"applications": [{"import_path": "moeray.cluster.application:build", "args": args}]}
    cluster.network.deploy(config, MOERAY_API_KEY=KEY)
    eventually(lambda: "status: DEPLOYING" not in cluster.network.serve("status"), PATIENCE)
    said = " ".join(cluster.network.serve("status").split())
    cluster.network.serve("shutdown", "--yes")
    assert "DEPLOY_FAILED" in said and "api_key_file" in said and "proxy on 0.0.0.0" in said


def test_one_machine(cluster, models):
    (cluster.network.home / "key").write_text(f"{KEY}\n")
    one_machine(cluster)
    cluster.settle()
    assert cluster.http.get("/cluster", headers={"x-api-key": ""}).status_code == 401
    assert set(cluster.workers()) == {"router", "attention-0", "expert-0", "cache"}
    assert_serves_right(cluster, models.reference("v3"))


def one_machine(cluster, **args):
    """Without drafts, whose timing would move the last bits of a repeated reply."""
    args |= {"api_key_file": str(cluster.network.home / "key"), "speculate": "off"}
    cluster.deploy("serve.yaml", drain_timeout=PATIENCE, host="0.0.0.0", **args)


def replaced(cluster, before):
    eventually(lambda: cluster.pids().get("router") not in (None, before["router"]), PATIENCE)
    cluster.settle()
    return {name for name, pid in cluster.pids().items() if pid != before[name]}


def test_other_settings_and_a_refusal_keep_the_experts(cluster, models):
    before, expected = cluster.pids(), reply(cluster)
    template = cluster.network.home / "template"
    template.write_text("{{ messages[0].content }}")
    changes = {"max_context": 2048, "cache_size": "1GB", "chat_template": str(template)}
    assert reply(cluster, midway=lambda: one_machine(cluster, **changes)) == expected
    assert replaced(cluster, before) == {"router", "attention-0", "cache"}
    assert cluster.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048

    before = cluster.pids()
    one_machine(cluster, max_context=1 << 30)
    eventually(lambda: "DEPLOY_FAILED" in cluster.network.serve("status"), PATIENCE)
    assert cluster.pids() == before and cluster.health() == "ok"
    one_machine(cluster, **changes)
    assert "expert-0" not in replaced(cluster, before)
    assert_serves_right(cluster, models.reference("v3"))


def test_a_new_model_loads_once_the_old_one_has_gone(cluster, models):
    before = cluster.pids()

    def new_expert():
        worker = cluster.workers().get("expert-0")
        return worker if worker and worker["pid"] not in (None, before["expert-0"]) else {}

    with cluster.complete([5], 4000, stream=True) as lingering, ThreadPoolExecutor(1) as reader:
        next(lingering)
        one_machine(cluster, model=str(models.folder("v2")))
        reader.submit(list, lingering)  # or a full socket would keep the old workers to the last
        eventually(lambda: new_expert().get("progress"), PATIENCE)
        assert not any(map(is_alive, (before["expert-0"], before["attention-0"])))
    assert replaced(cluster, before) == before.keys()
    assert_serves_right(cluster, models.reference("v2"))


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_deleting_the_application_lets_a_cache_transfer_finish(cluster):
    prompt = {"prompt": [5] * 200}
    cluster.http.post("/cache/warm?name=a", json=prompt, timeout=PATIENCE).raise_for_status()
    exported, before = cluster.http.get("/cache/export?name=a").content, cluster.pids()

    def slowly():
        yield exported[:10]
        cluster.network.deploy({"proxy_location": "Disabled", "applications": []})
        eventually(lambda: cluster.health() != "ok", PATIENCE)
        time.sleep(2 * FIND_SECONDS)  # in which idle workers would have stopped
        yield exported[10:]

    cluster.http.put("/cache/import?name=b", content=slowly(), timeout=60).raise_for_status()
    # Well within the drain's time.
    eventually(lambda: not any(map(psutil.pid_exists, before.values())), 60)


class TestHosts:
    HOST = {"expert_workers": 2, "shares_cores": True}  # noqa: RUF012

    def deploy(self, cluster, nodes):
        args = {"deterministic": True, "expert_workers": 2, "expert_replicas": 2}
        hosts = {node: self.HOST | {"isa": INVARIANT_ISAS[0]} for node in nodes}
        cluster.deploy("serve-hosts.yaml", hosts, **args)

    @pytest.fixture(scope="class")
    def expected(self, cluster):
        self.deploy(cluster, ["a", "b"])
        cluster.settle(a=EXPERTS, b=EXPERTS)
        return reply(cluster)

    def test_the_answer_is_right_and_crosses_by_tcp(self, cluster, expected, models):
        assert_serves_right(cluster, models.reference("v3"))
        assert cluster.metric("tcp_calls_total") > 0
        for name, worker in cluster.workers().items():
            assert worker["resident_bytes"] > 0
            assert (worker["cpus"] and worker["isa"]) or name in ("router", "cache")

    def test_a_replica_covers_for_a_host_that_is_cut_off(self, cluster, expected):
        assert reply(cluster, midway=lambda: cluster.network.connect("b", up=False)) == expected
        eventually(lambda: cluster.health() == "degraded")
        cluster.network.connect("b", up=True)
        cluster.settle(a=EXPERTS, b=EXPERTS)

    def test_a_replica_covers_for_a_killed_worker(self, cluster, expected):
        dead = cluster.pids()["experts-a/expert-1"]
        assert reply(cluster, midway=lambda: os.kill(dead, signal.SIGKILL)) == expected
        cluster.recover_from(dead)
        cluster.settle(a=EXPERTS, b=EXPERTS)

    def test_hosts_are_added_and_removed_under_load(self, cluster, expected):
        before, loaded = cluster.pids(), cluster.metric("expert_loaded_bytes_total")
        with under_load(cluster, expected):
            self.deploy(cluster, ["a", "b", "head"])
            cluster.settle(a=11, b=11, head=10)
            assert cluster.pids().items() >= before.items()
            assert cluster.metric("expert_loaded_bytes_total") == loaded * 42 / 32
            voided = cluster.metric("voided_steps_total")
            self.deploy(cluster, ["a", "head"])
            cluster.settle(a=EXPERTS, head=EXPERTS)
        assert cluster.metric("voided_steps_total") == voided
        kept = {name: pid for name, pid in before.items() if "experts-b" not in name}
        assert cluster.pids().items() >= kept.items()
