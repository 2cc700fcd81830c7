"""A trained model, through every role."""

import json
import re
import signal
from types import SimpleNamespace

import pytest

from tests.cluster.api.clients import CITY, CLIENTS, Chat, Messages
from tests.cluster.scripted import anthropic_client, eventually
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


def test_a_copied_passage_is_drafted_and_ends_at_a_stop_string(server):
    passage = "Seven green owls borrowed a rusty ladder to paint the harbour before noon on Friday."
    accepted = server.metric("spec_decode_num_accepted_tokens_total")
    prompt = f"Original: {passage}\nExact copy: Seven green"
    choice = server.complete(prompt, 40, stop=[" noon"], logprobs=0).choices[0]
    assert f"Seven green{choice.text} noon on Friday." == passage and choice.finish_reason == "stop"
    assert sum(choice.logprobs.token_logprobs) > -3
    assert server.metric("spec_decode_num_accepted_tokens_total") > accepted


def clients_of(server):
    anthropic = anthropic_client(server.url, KEY)
    return SimpleNamespace(name=NAME, client=server.client, anthropic=anthropic)


@pytest.mark.parametrize("api", CLIENTS)
def test_it_calls_a_tool_and_uses_the_result(server, api):
    client = api(clients_of(server), stream=True, question="What is the weather in Paris?")
    greedy = {"limit": 80, "extra_body": {"temperature": 0, "cache_salt": api.__name__}}
    call = client.ask(**greedy)
    assert call.calls == [("weather", {"city": "Paris"})]
    client.answer({call.ids[0]: '{"temperature": "17 degrees", "sky": "cloudy"}'})
    answer = client.ask(**greedy)
    assert "17" in answer.text and not answer.calls
    assert answer.usage[1] > call.usage[0] - 64 > 0 == call.usage[1]


def test_it_is_held_to_a_schema_and_to_a_tool(server):
    closed = CITY | {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": closed}}
    reply = Chat(clients_of(server), tools=False, question=QUESTION).ask(
        temperature=0, response_format=form
    )
    assert json.loads(reply.text) == {"city": "Paris"}
    reply = Messages(clients_of(server), question="Say hello.").ask(
        tool_choice={"type": "tool", "name": "weather"}, extra_body={"temperature": 0}
    )
    [(name, arguments)] = reply.calls
    assert (name, list(arguments)) == ("weather", ["city"])


def test_an_echo_scores_tokens_as_generating_them_did(server):
    fields = {"model": NAME, "temperature": 0, "logprobs": 0}
    made = server.client.completions.create(prompt="One, two,", max_tokens=4, **fields).choices[0]
    echo = server.client.completions.create(
        prompt=f"One, two,{made.text}", max_tokens=0, echo=True, **fields
    ).choices[0]
    assert echo.logprobs.tokens[-4:] == made.logprobs.tokens
    assert echo.logprobs.token_logprobs[-4:] == pytest.approx(made.logprobs.token_logprobs, abs=0.1)


def test_a_retry_picks_up_the_blocks_of_a_dropped_request_and_both_are_logged(server):
    body = {"prompt": [*range(1000, 1300)], "max_tokens": 3000, "ignore_eos": True, "stream": True}
    steps = server.metric("steps_total")
    with server.http.stream("POST", "/v1/completions", json=body) as dropped:
        eventually(lambda: server.metric("steps_total") > steps)
    line = (
        rf"id={dropped.headers['x-request-id']} worker=attention\S* prompt=300 .* finish=cancelled"
    )
    eventually(lambda: re.search(line, server.output))
    cached = server.complete(body["prompt"]).usage.prompt_tokens_details.cached_tokens
    assert cached >= 64
    eventually(lambda: f"prompt=300 cached={cached} output=1" in server.output)


def test_chat_talks_to_it(server):
    done = moeray("chat", QUESTION, "--url", server.url, "--api-key", KEY, "--temperature", 0)
    assert "Paris" in done.stdout


def test_the_processes_hold_little_but_the_weights(server):
    """The pool is left out of the allowance, since these tests touch little of it."""
    processes = server.processes()
    assert sum(p.memory_info().rss for p in processes) < 1.1 * WEIGHT_BYTES + 2.5e9
    assert not [m.path for p in processes for m in p.memory_maps() if "libtorch" in m.path]
