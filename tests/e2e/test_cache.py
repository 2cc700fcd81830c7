"""Prefill that outlives its client and its server."""

import json
import signal

import pytest

from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, Server, moeray
from tests.support.oracle import random_tokens

pytestmark = pytest.mark.slow

PROMPT = random_tokens(3000, 256)
SLOW = "--deterministic", "--isa", "portable"  # so that a prefill can be caught halfway


def ask(server, prompt=PROMPT, max_tokens=8):
    reply = server.complete(prompt, max_tokens, logprobs=3)
    return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens


def cache(server, *args):
    done = moeray("cache", *args, "--url", server.url, "--api-key", KEY)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def killed(models, tmp_path_factory):
    """The folder of a server that lost a client halfway through a prefill, and then its life."""
    folder = tmp_path_factory.mktemp("killed")
    (request := folder / "request.json").write_text(json.dumps({"prompt": PROMPT[::-1]}))
    with Server(models.gguf("v3", type="Q4_K"), folder, *SLOW) as server:
        with server.ready().complete(PROMPT, stream=True):
            eventually(lambda: server.metric("cache_blocks"))
            assert all(server.http.get(route).is_success for route in ("/health", "/v1/models"))
            assert server.metric("num_requests_running") == 1
        eventually(lambda: not server.metric("num_requests_running"))
        eventually(lambda: not server.metric("kv_cache_usage_perc"))  # once its step has ended
        assert server.metric("steps_total") < 3
        assert "2,944" in cache(server, "warm", "doc", request, "--as", "request")
        assert "No prefix is named" in cache(server, "pin", "absent")
        assert "Wrote" in cache(server, "export", "doc", folder / "doc.prefix")
        server.kill("attention-0")
        server.stop(signal.SIGKILL)
    return folder


def test_other_workers_go_on_from_there_with_the_same_bits(models, killed):
    flags = "--transport", "object-ref", "--threads", 1, "--attention-workers", 2
    with Server(models.gguf("v3", type="Q4_K"), killed, *SLOW, *flags) as server:
        resumed, cached = ask(server.ready())
        assert cached in (1024, 2048)
        cold = server.http.post(
            "/v1/completions",
            json={"prompt": PROMPT, "max_tokens": 1, "logprobs": 0, "temperature": 0}
            | {"cache_salt": "another tenant"},
            timeout=None,
        ).json()
        assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert cold["choices"][0]["logprobs"]["token_logprobs"] == resumed.token_logprobs[:1]
        assert "Removed" in cache(server, "rm", "doc")
        assert "2,944" in cache(server, "import", killed / "doc.prefix")
        assert ask(server, PROMPT[::-1])[1] == 2944


def test_other_kv_values_share_nothing(models, killed):
    with Server(models.gguf("v3", type="Q4_K"), killed, *SLOW, "--kv-dtype", "q8") as server:
        assert "other weights, settings" in cache(server.ready(), "import", killed / "doc.prefix")
        assert ask(server, PROMPT[:200])[1] == 0


def test_other_rounding_shares_nothing_and_a_full_context_shifts(models, killed):
    flags = "--context-shift", 64, "--max-context", 3008
    with Server(models.gguf("v3", type="Q4_K"), killed, *flags) as server:
        assert "other weights, settings" in cache(server.ready(), "import", killed / "doc.prefix")
        logprobs, cached = ask(server, max_tokens=100)
        assert (len(logprobs.tokens), cached) == (100, 0)
        assert server.metric("context_shift_tokens_total") == 22 * 64
