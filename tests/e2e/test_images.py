"""A conversation with pictures, in a real cluster."""

import os
import signal

import pytest

from tests.cluster.api.images.files import part, saved
from tests.cluster.scripted import eventually
from tests.e2e.server import NAME, Server
from tests.support.vision import picture

pytestmark = pytest.mark.slow


def asking(*seeds):
    pictures = [part("/v1/chat/completions", saved(picture(400, 300, seed))) for seed in seeds]
    return [{"role": "user", "content": [{"type": "text", "text": "Look. " * 30}, *pictures]}]


def chat(server, messages, max_tokens, **fields):
    fields |= {"temperature": 0, "logprobs": True, "extra_body": {"ignore_eos": True}}
    return server.client.chat.completions.create(
        model=NAME, messages=messages, max_tokens=max_tokens, **fields
    )


def logprobs_of(reply):
    found = (choice.logprobs for choice in reply.choices)
    return [token.logprob for each in found if each for token in each.content or ()]


def test_a_stream_outlives_its_worker_and_nothing_is_encoded_twice(models, tmp_path):
    with Server(models.folder("qwen3.5-vision"), tmp_path, "--deterministic") as server:
        first = chat(server.ready(), asking(0, 1), 1500)
        eventually(lambda: server.metric("encoded_images_total") == 2)
        eventually(lambda: not server.metric("cache_unsaved_blocks"))

        logprobs, pid = [], server.workers()["attention-0"]["pid"]
        for chunk in chat(server, asking(0, 1), 1500, stream=True):
            if logprobs_of(chunk) and not logprobs:
                os.kill(pid, signal.SIGKILL)
            logprobs += logprobs_of(chunk)
        server.recover_from(pid)
        assert logprobs == logprobs_of(first) and server.metric("resumed_requests_total") == 1

        # The new worker: the second picture ends past the prompt's snapshot.
        turns = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        usage = chat(server, asking(0, 1) + turns, 1).usage
        assert (
            usage.prompt_tokens_details.cached_tokens == (first.usage.prompt_tokens - 16) // 64 * 64
        )
        other = chat(server, asking(0, 2), 20)
        assert logprobs_of(other) != logprobs[:20]
        eventually(lambda: server.metric("encoded_images_total"))
        assert server.metric("encoded_images_total") == 1
        assert server.stop(signal.SIGINT) == 0
