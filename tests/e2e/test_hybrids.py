"""Models with state in slots, residual streams and an MTP layer, in a real cluster."""

import signal

import pytest

from tests.cluster.scripted import eventually
from tests.e2e.server import Server
from tests.support.hybrid_mtp import HybridMtpReference
from tests.support.oracle import random_tokens
from tests.support.stateful_mtp import V4MtpReference

pytestmark = pytest.mark.slow

PROMPT = random_tokens(1000, 256)


@pytest.mark.parametrize("family", ["flash-next", "v4"])
def test_its_state_outlives_each_worker_and_moves_with_a_prefix(tmp_path, family):
    reference = V4MtpReference() if family == "v4" else HybridMtpReference(family)
    folder = reference.save(tmp_path / "model")
    flags = "--speculate", "mtp", "--expert-workers", 2, "--deterministic"
    with Server(folder, tmp_path, *flags) as server:
        first = server.ready().complete(PROMPT, 300, logprobs=1).choices[0].logprobs
        assert "recurrent state" in server.output
        assert ("n-gram table" in server.output) == (family == "flash-next")
        assert server.metric("spec_decode_num_drafts_total")
        eventually(lambda: server.metric("cache_blocks") == 1300 // 64 + 2)

        for worker in ("expert-1", "attention-0"):
            logprobs, killed = [], None
            for chunk in server.complete(PROMPT, 300, logprobs=1, stream=True):
                if found := chunk.choices[0].logprobs:  # a heartbeat has none
                    logprobs += found.token_logprobs
                killed = killed or server.kill(worker)
            server.recover_from(killed)
            assert logprobs == first.token_logprobs

        again = server.complete([*PROMPT[:990], 5], 1)
        assert again.usage.prompt_tokens_details.cached_tokens == 960
        server.complete(PROMPT[:700], 1)
        eventually(lambda: server.metric("prefix_cache_no_snapshot_tokens_total") == 640)
        server.http.post(
            "/cache/warm?name=a", json={"prompt": PROMPT}, timeout=60
        ).raise_for_status()
        exported = server.http.get("/cache/export?name=a").content
        server.http.put("/cache/import?name=b", content=exported).raise_for_status()
        assert server.stop(signal.SIGINT) == 0
