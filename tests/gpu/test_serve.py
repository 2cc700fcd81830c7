"""`moeray serve` on a GPU, with every role."""

import signal

import numpy as np
import pytest

from tests.support.oracle import MEDIAN_LIMIT, logprobs, random_tokens


def test_two_workers_serve_through_the_loss_of_an_expert_worker(cuda, models, tmp_path):
    pytest.importorskip("ray")
    pytest.importorskip("openai")
    from tests.e2e.server import Server

    reference = models.reference("v3")
    flags = "--device cuda:0,cuda:0 --gpu-memory 6GB --expert-workers 2 --hot-experts 4"
    with Server(models.folder("v3"), tmp_path, *flags.split()) as server:

        def check(length):
            prompt = random_tokens(length, reference.config.vocab_size, seed=length)
            reply = server.complete(prompt, 80, logprobs=1).choices[0].logprobs
            tokens = [int(token.removeprefix("token_id:")) for token in reply.tokens]
            expected = logprobs(reference, prompt + tokens)[range(length - 1, length + 79), tokens]
            assert np.median(np.abs(expected - reply.token_logprobs)) <= MEDIAN_LIMIT

        server.ready()
        check(10)
        server.recover_from(server.kill("expert-1"))
        check(2000)
        assert server.metric("gpu_graphs") >= 2
        assert server.metric("gpu_streamed_bytes_total") > 0
        assert (
            0 < server.metric("gpu_expert_hits_total") < server.metric("gpu_expert_choices_total")
        )
        assert server.stop(signal.SIGTERM) == 0
