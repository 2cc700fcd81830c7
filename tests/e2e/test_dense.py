"""A trained model that has no routed experts, by its name on the hub."""

import signal

from tests.e2e.server import NAME, Server
from tests.support.models import SMOLLM


def test_it_answers_without_expert_workers(smollm, tmp_path):
    with Server(SMOLLM, tmp_path) as server:
        assert set(server.ready().workers()) == {"router", "attention-0", "cache"}
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model=NAME, messages=messages, temperature=0, max_tokens=60
        )
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        assert server.metric("generation_tokens_total") == reply.usage.completion_tokens
        assert server.stop(signal.SIGINT) == 0
