import codecs
import json
import random

import pytest

from moeray.cluster.api.openai.requests import ChatRequest, CompletionRequest
from tests.cluster.scripted import CARD

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "hello"}]}, TEXT: {"prompt": "hello"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "images"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools: This is not supported"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"n": 2}, "n: This is not supported"),
        (CHAT, {"logit_bias": {"5": 1}}, "logit_bias"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"top_logprobs": 3}, "needs logprobs"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"top_p": 1.5}, "top_p"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"stream": "yes"}, "stream"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"stop": ["x"] * 65}, "stop"),
        (TEXT, {"stop_token_ids": [-1]}, "-1 is unknown"),
        (TEXT, {"prompt": ["a", "b"]}, "one prompt"),
        (TEXT, {"prompt": [True]}, "one prompt"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [CARD.vocab_size]}, "unknown"),
        (TEXT, {"prompt": [2**70]}, "unknown"),
        (TEXT, {"prompt": [5] * 600}, "512 tokens, reply included, but the prompt has 600"),
        (TEXT, {"prompt": "x" * (2 << 20)}, "bytes"),
    ],
)
def test_a_bad_field_is_named_and_reaches_no_worker(scripted, path, fields, said):
    assert said in refusal(scripted.http.post(path, json=GOOD[path] | fields))
    assert scripted.engine.requests.empty()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt":"\\ud800"}',
        b'{"prompt":"a","top_p":NaN}',
        b"[" * 9999,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_bad_body_is_refused(scripted, body):
    assert "body" in refusal(scripted.http.post(TEXT, content=body))


def test_unknown_routes_and_methods_have_the_same_shape(scripted):
    refusal(scripted.http.post("/v1/embeddings"), 404)
    refusal(scripted.http.get(TEXT), 405)


def test_fields_that_ask_for_nothing_are_accepted(scripted):
    idle = {"n": 1, "tools": [], "user": "x", "audio": None, "response_format": {"type": "text"}}
    assert scripted.http.post(CHAT, json=GOOD[CHAT] | idle).status_code == 200


def test_a_body_from_a_windows_file_is_read(scripted):
    body = codecs.BOM_UTF8 + json.dumps(GOOD[TEXT], indent=1).replace("\n", "\r\n").encode()
    assert scripted.http.post(TEXT, content=body).json()["choices"][0]["text"] == "hello world"


def test_no_value_of_any_field_is_a_server_error(scripted):
    values = [
        None,
        True,
        0,
        -1,
        1,
        2**63,
        10**30,
        0.5,
        1e308,
        "",
        "é",
        [],
        [[]],
        [0],
        {},
        {"a": []},
    ]
    rng = random.Random(0)
    for path, schema in ((CHAT, ChatRequest), (TEXT, CompletionRequest)):
        for _ in range(400):
            names = rng.sample([*schema.model_fields, *schema.neutral], 2)
            body = GOOD[path] | {name: rng.choice(values) for name in names}
            assert scripted.http.post(path, json=body).status_code in (200, 400, 404), body
