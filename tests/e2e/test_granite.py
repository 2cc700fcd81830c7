"""A trained model, through every role."""

import signal

import pytest

from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, NAME, Server, moeray

QUESTION = "What is the capital of France? Answer in one word."
WEIGHT_BYTES = 1.42e9  # 1.33 billion weights at 8.5 bits


@pytest.fixture(scope="module")
def server(granite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    with Server(granite, folder, "--quantize", "q8", "--max-context", 4096) as server:
        yield server.ready()
        assert server.stop(signal.SIGINT) == 0


def ask(server, text, **fields):
    messages = [{"role": "user", "content": text}]
    return server.client.chat.completions.create(
        model=NAME, messages=messages, temperature=0, max_tokens=40, **fields
    )


def test_it_answers_the_same_streamed_or_not(server):
    choice = ask(server, QUESTION).choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    chunks = ask(server, QUESTION, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert server.metric("mailbox_calls_total") > 0


def test_it_finds_a_fact_in_a_long_prompt_and_then_in_the_cache(server):
    filler = "The river runs past the old mill and on to the sea. " * 25
    text = f"{filler}The password is marmalade. {filler}\nWhat is the password?"
    first, second = ask(server, text), ask(server, text)
    for reply in (first, second):
        assert "marmalade" in reply.choices[0].message.content.lower()
    assert second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens <= 64
    eventually(lambda: server.metric("cache_blocks") >= 10)


def test_chat_talks_to_it(server):
    done = moeray("chat", QUESTION, "--url", server.url, "--api-key", KEY, "--temperature", 0)
    assert "Paris" in done.stdout


def test_the_processes_hold_little_but_the_weights(server):
    """The pool is left out of the allowance, since these tests touch little of it."""
    processes = server.processes()
    assert sum(p.memory_info().rss for p in processes) < 1.1 * WEIGHT_BYTES + 2.5e9
    assert not [m.path for p in processes for m in p.memory_maps() if "libtorch" in m.path]
