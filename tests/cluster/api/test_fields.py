"""A field that changes the result is honoured, or refused by name."""

import logging
from dataclasses import replace

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses

from moeray.cluster.api.model import Defaults
from moeray.cluster.api.requests import foreign
from tests.cluster.api.cards import QWEN
from tests.cluster.api.sdk import hints
from tests.cluster.api.test_bad_requests import CHAT, GOOD, MESSAGES, RESPONSES, TEXT, refusal
from tests.cluster.scripted import ScriptedServer
from tests.support.text import TURN

CHATS = (CHAT, RESPONSES, MESSAGES)
SCHEMA = {"type": "object", "properties": {"fox": {"type": "integer"}}}


def sent(server, path, **fields):
    response = server.http.post(path, json=GOOD[path] | fields)
    assert response.status_code == 200, response.text
    return server.engine.requests.get(timeout=30)


def text(server, **fields):
    return server.http.post(TEXT, json=GOOD[TEXT] | fields).json()["choices"][0]["text"]


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(foreign, "_noted", set())
    caplog.set_level(logging.WARNING, foreign.__name__)
    return caplog


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (CHAT, chat.CompletionCreateParamsStreaming),
        (TEXT, completions.CompletionCreateParamsStreaming),
        (RESPONSES, responses.ResponseCreateParamsStreaming),
        (MESSAGES, messages.MessageCreateParamsStreaming),
        (MESSAGES, beta_messages.MessageCreateParamsStreaming),
    ],
)
def test_every_field_of_the_official_clients_is_known(scripted, warnings, path, kind):
    sent(scripted, path, **dict.fromkeys(hints(kind).keys() - GOOD[path].keys()))
    assert warnings.messages == []


def test_a_field_that_nobody_defines_is_logged_once(scripted, warnings):
    for path in GOOD:
        sent(scripted, path, **{"novel\nty": 1})
    assert warnings.messages == ["The field 'novel\\nty' is not known, and is ignored."]


@pytest.mark.parametrize(
    ("path", "name", "idle", "asking"),
    [
        (CHAT, "mirostat", 0, 2),
        (CHAT, "typical_p", 1.0, 0.9),
        (CHAT, "dry_multiplier", 0.0, 0.8),
        (CHAT, "bad_words", [], ["fox"]),
        (CHAT, "truncate_prompt_tokens", None, 10),
        (CHAT, "prompt_logprobs", None, 0),
        (CHAT, "echo", "false", True),
        (CHAT, "adaptive_target", -0.01, 0),
        (CHAT, "reasoning_format", "auto", "none"),
        (TEXT, "tools", [], [{}]),
        (TEXT, "best_of", 1, 2),
        (RESPONSES, "n", 1, 2),
        (MESSAGES, "logprobs", False, True),
        (MESSAGES, "mcp_servers", [], [{}]),
    ],
)
def test_one_that_is_not_honoured_is_refused_if_it_asks_anything(
    scripted, path, name, idle, asking
):
    sent(scripted, path, **{name: idle})
    assert name in refusal(scripted.http.post(path, json=GOOD[path] | {name: asking}))


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_window": 64}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_window": 0}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"penalty_window": 0}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"min_new_tokens": 3}, {"min_tokens": 3}),
        ({"temperature": "2.5", "top_k": 40.0}, {"temperature": 2.5, "top_k": 40}),
        ({"samplers": ["top_k"], "top_k": 4}, {"top_k": 4, "top_p": 1, "temperature": 1}),
        ({"logit_bias": [[5, False], [6, 1]]}, {"logit_bias": [(5, -1e6), (6, 1)]}),
        ({"logit_bias": {"5": 0}}, {"logit_bias": [(5, 0)]}),
    ],
)
def test_sampling_as_other_servers_spell_it(scripted, path, fields, sampling):
    found = sent(scripted, path, **fields).sampling
    found = replace(found, logit_bias=list(map(tuple, found.logit_bias)))
    assert {name: getattr(found, name) for name in sampling} == sampling


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize("name", foreign.SPELLINGS["max_tokens"])
def test_a_length_and_no_limit(scripted, path, name):
    lengths = [sent(scripted, path, **{name: given}).max_tokens for given in (2.0, 0, -1, 10**30)]
    assert lengths == [2, 0, 512, 512]


@pytest.mark.parametrize(("seed", "distinct"), [(-1, 3), (2**32 - 1, 3), (7, 1), (-2, 1)])
def test_a_seed_of_minus_one_is_random(scripted, seed, distinct):
    assert len({sent(scripted, CHAT, seed=seed).sampling.seed for _ in range(3)}) == distinct


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": '{"const": "fox"}'},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"guided_regex": "fox+"},
        {"guided_choice": ["fox", "dog"]},
        {"grammar": 'root ::= "fox"'},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}},
        {"structured_outputs": {"choice": ["fox"]}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_constraint_reaches_the_engine(scripted, path, fields):
    assert "fox" in sent(scripted, path, **fields).guidance.grammar


@pytest.mark.parametrize("path", CHATS)
@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"think": False},
        {"think": "none"},
        {"thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "off"},
    ],
    ids=str,
)
def test_thinking_is_turned_off(thinker, path, fields):
    assert thinker.tokenizer.decode(sent(thinker, path, **fields).prompt).endswith("</think>")


@pytest.mark.parametrize(
    "fields", [{"reasoning": {"max_tokens": 9}}, {"thinking_budget_tokens": 9}], ids=str
)
def test_a_thinking_budget(thinker, fields):
    assert sent(thinker, CHAT, **fields).guidance.thinking_budget == 9


def test_thoughts_are_left_out_when_asked(thinker):
    thinker.engine.say("the fox</think>hello")
    body = thinker.http.post(CHAT, json=GOOD[CHAT] | {"include_reasoning": False}).text
    assert "hello" in body and "fox" not in body


def test_what_the_text_keeps(scripted):
    scripted.engine.say(f"the{TURN} fox the fox")
    assert text(scripted) == "the fox the fox"
    assert text(scripted, skip_special_tokens=False) == f"the{TURN} fox the fox"
    assert text(scripted, stop=" fox", include_stop_str_in_output=True) == "the fox"
    assert text(scripted, stop=" fox", min_tokens=3) == "the fox the"
    assert text(scripted, stop=TURN) == text(scripted, stop=[], stop_sequences=[" fox"]) == "the"


def test_a_start_token_is_left_out_when_asked(scripted):
    assert sent(scripted, TEXT).prompt[1:] == sent(scripted, TEXT, add_special_tokens=False).prompt


@pytest.mark.parametrize("path", CHATS)
def test_the_servers_defaults_come_between_the_requests_and_the_checkpoints(path):
    defaults = Defaults({"temperature": 0.1}, max_tokens=7, thinking=False, thinking_budget=5)
    with ScriptedServer(replace(QWEN, defaults=defaults)) as server:
        usual = sent(server, path)
        own = sent(server, path, temperature=1, max_tokens=-1, reasoning_effort="high")
        assert sent(server, TEXT).max_tokens == 7
    assert (usual.sampling.temperature, usual.sampling.top_p, usual.max_tokens) == (0.1, 0.95, 7)
    assert server.tokenizer.decode(usual.prompt).endswith("</think>")
    assert (own.sampling.temperature, own.max_tokens) == (1, QWEN.context)
    assert (own.guidance.opening, own.guidance.thinking_budget) == ("thinking", 5)


def test_every_name_is_listed_for_both_clients():
    with ScriptedServer(replace(QWEN, aliases=("other",))) as server:
        sent(server, CHAT, model="other")
        for client in (server.client, server.anthropic):
            listed = list(client.models.list())
            assert [type(m).model_validate(m.to_dict()).id for m in listed] == [QWEN.name, "other"]
            assert client.models.retrieve("other").id == "other"


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize("prefix", ["", "/v1", "/v1/v1"])
def test_a_route_answers_under_any_prefix_with_timings(scripted, path, prefix):
    reply = scripted.http.post(prefix + path.removeprefix("/v1"), json=GOOD[path]).json()
    timings, prompt = reply["timings"], scripted.engine.requests.get().prompt
    assert (timings["cache_n"], timings["prompt_n"]) == (1, len(prompt) - 1)
    assert timings["predicted_n"] == len(scripted.engine.script)
    streamed = scripted.http.post(path, json=GOOD[path] | {"stream": True}).text
    assert '"predicted_per_second"' in streamed
