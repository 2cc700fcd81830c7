"""A trained model that has no routed experts, by its name on the hub."""

import signal

from tests.e2e.server import NAME, Server
from tests.support.models import SMOLLM


def test_it_answers_without_expert_workers_and_drafts_for_itself(smollm, tmp_path):
    with Server(SMOLLM, tmp_path, "--speculate", SMOLLM) as server:
        assert set(server.ready().workers()) == {"router", "attention-0", "cache"}
        assert server.complete("1, 2, 3,", 6).choices[0].text == " 4, 5,"
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model=NAME, messages=messages, temperature=0, max_tokens=60
        )
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        assert server.metric("generation_tokens_total") == 6 + reply.usage.completion_tokens
        assert server.stop(signal.SIGINT) == 0
