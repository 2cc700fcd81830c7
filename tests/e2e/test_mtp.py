"""Drafts from the model's own layer, whose experts are at the expert workers."""

import signal

from tests.e2e.server import Server
from tests.support.mtp import MtpReference
from tests.support.oracle import random_tokens


def test_it_drafts_outlives_an_expert_worker_and_moves_prefixes(tmp_path):
    reference, prompt = MtpReference.agreeing("v3"), random_tokens(100, 256)
    flags = "--speculate", "mtp", "--expert-workers", 2, "--deterministic"
    with Server(reference.gguf(tmp_path / "model.gguf"), tmp_path, *flags) as server:
        first = server.ready().complete(prompt, 100, logprobs=1)
        assert "2 layers and MTP" in server.output
        # The first draft is verified whatever it costs. How many follow depends on the clock.
        assert server.metric("spec_decode_num_accepted_tokens_total")

        server.recover_from(server.kill("expert-1"))
        second = server.complete(prompt, 100, logprobs=1)
        assert second.usage.prompt_tokens_details.cached_tokens == 64
        assert second.choices[0].logprobs == first.choices[0].logprobs

        server.http.post(
            "/cache/warm?name=a", json={"prompt": prompt}, timeout=60
        ).raise_for_status()
        exported = server.http.get("/cache/export?name=a").content
        server.http.put("/cache/import?name=b", content=exported).raise_for_status()
        assert server.stop(signal.SIGINT) == 0
