"""One server with two expert workers, on a random model. Each test leaves it whole."""

import ipaddress
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.cluster.scripted import eventually
from tests.e2e.checks import assert_serves_right
from tests.e2e.server import Server
from tests.support.oracle import random_tokens


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    # Replies are compared exactly, and drafts would let the clock decide their rounding.
    flags = "--expert-workers", 2, "--threads", 9999, "--speculate", "off"
    with Server(models.folder("v3"), folder, *flags) as server:
        yield server.ready()
        assert server.stop(signal.SIGTERM) == 0


def test_each_role_is_a_process_of_its_own(server):
    workers = server.workers()
    assert set(workers) == {"router", "attention-0", "expert-0", "expert-1", "cache"}
    assert len({worker["pid"] for worker in workers.values()}) == 5


def test_the_output_is_a_plan_and_a_url(server):
    lines = server.output.splitlines()
    assert len(lines) <= 8 and lines[-1].endswith(f"{server.url}/v1")
    assert "--threads 9999 is more than the CPUs" in server.output


def test_logprobs_are_right_through_the_mailbox(server, models):
    assert_serves_right(server, models.reference("v3"))
    assert server.metric("mailbox_calls_total") > 0


def test_ray_keeps_to_loopback_and_to_normal_priority(server):
    launcher, *others = server.processes()
    for process in others:
        assert process.nice() == launcher.nice()
        for connection in process.net_connections():
            for end in filter(None, (connection.laddr, connection.raddr)):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, process


def test_ray_neither_reports_usage_nor_kills_for_memory(server):
    [raylet] = [process for process in server.processes() if process.name() == "raylet"]
    settings = raylet.environ()
    assert settings["RAY_USAGE_STATS_ENABLED"] == settings["RAY_memory_monitor_refresh_ms"] == "0"
    logs = {path.name for path in server.temp.glob("*/ray/session_latest/logs/*")}
    assert "raylet.out" in logs and "dashboard.log" not in logs


def test_ray_answers_nobody_without_its_token(server):
    [gcs] = [process for process in server.processes() if process.name() == "gcs_server"]
    [port] = [c.laddr.port for c in gcs.net_connections() if c.status == "LISTEN"]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        list_nodes = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        with pytest.raises(grpc.RpcError) as caught:
            list_nodes(b"", timeout=30)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_seed_repeats_a_reply(server):
    def sample(seed):
        return server.complete([5, 6], 30, temperature=1, seed=seed).choices[0].text

    assert sample(1) == sample(1) != sample(2)


def test_a_bad_request_disturbs_none_of_a_batch(server):
    with ThreadPoolExecutor(9) as pool:
        good = [pool.submit(server.complete, [5 + n], 100 + n) for n in range(8)]
        bad = pool.submit(server.complete, [5] * 5000)
    assert [reply.result().usage.completion_tokens for reply in good] == list(range(100, 108))
    assert bad.exception().code == "context_length_exceeded"


def test_a_reply_ends_where_the_context_does(server):
    reply = server.complete([5] * 4090, 100)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


def test_a_disconnect_frees_the_pages(server):
    before = server.metric("generation_tokens_total")
    with server.complete([5], 4000, stream=True) as stream:
        next(stream)
    eventually(lambda: server.metric("num_requests_running") == 0)
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.metric("generation_tokens_total") - before < 4000


def test_a_stream_outlives_an_expert_worker(server):
    expected = server.complete([7, 8], 600).choices[0].text
    before = server.workers()
    stream = server.complete([7, 8], 600, stream=True)
    chunks = [next(stream)]
    dead = server.kill("expert-1")
    assert "".join(chunk.choices[0].text for chunk in [*chunks, *stream]) == expected
    server.recover_from(dead)
    assert server.metric("voided_steps_total") > 0
    assert [name for name, w in server.workers().items() if w["pid"] != before[name]["pid"]] == [
        "expert-1"
    ]


def test_a_new_attention_worker_restores_prefixes_and_keeps_the_experts(server):
    prompt = random_tokens(300, 250, seed=5)
    first = server.complete(prompt, 5)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    eventually(lambda: server.metric("cache_unsaved_blocks") == 0)
    expert = server.workers()["expert-0"]["pid"]
    server.recover_from(server.kill("attention-0"))
    again = server.complete(prompt, 5)
    assert again.usage.prompt_tokens_details.cached_tokens == 256
    assert again.choices[0].text == first.choices[0].text
    assert server.workers()["expert-0"]["pid"] == expert


def test_requests_are_right_without_the_cache_service(server, models):
    dead = server.kill("cache")
    assert_serves_right(server, models.reference("v3"), seed=1)
    assert server.http.get("/health").status_code == 200
    server.recover_from(dead)


def test_a_new_router_takes_the_same_port(server):
    attention = server.workers()["attention-0"]["pid"]
    server.recover_from(server.kill("router"))
    assert server.complete([5], 3).usage.completion_tokens == 3
    assert server.workers()["attention-0"]["pid"] == attention
