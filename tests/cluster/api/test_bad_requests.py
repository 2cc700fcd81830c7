import codecs
import json
from dataclasses import replace
from functools import reduce

import pytest

from moeray.cluster.text import Tokenizer
from moeray.workers.engine.messages import Event
from tests.cluster.scripted import CARD, ScriptedServer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "hello"}]}
GOOD = {CHAT: HI, TEXT: {"prompt": "hello"}, RESPONSES: {"input": "hello"}, MESSAGES: HI}
DEEP = reduce(lambda schema, _: {"items": schema}, range(64), {})
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
HUGE_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (2 << 20)}}
NO_IMAGES = "Send only text. This model has no vision tower."


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def function(**fields):
    return {"type": "function", "function": {"name": "f", **fields}}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    anthropic = response.url.path.startswith(MESSAGES)
    assert set(error) == (
        {"type", "message"} if anthropic else {"message", "type", "param", "code"}
    )
    return error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "needs content"),
        (CHAT, {"messages": user({"type": "text", "text": 1})}, "messages.0.content.0.text: "),
        (CHAT, {"guided_regex": "a", "guided_choice": ["b"]}, "two forms"),
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structural_tag is not"),
        (CHAT, {"samplers": ["temperature", "top_k"]}, "in that order"),
        (CHAT, {"n_predict": 1.5}, "n_predict: "),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {}})}, NO_IMAGES),
        (CHAT, {"messages": user(HUGE_IMAGE)}, NO_IMAGES),
        (CHAT, {"tools": [{"type": "function"}]}, "tools.0: A tool of type function needs"),
        (CHAT, {"tools": [function(parameters=DEEP)]}, "at most 64 deep"),
        (CHAT, {"tools": [function()] * 1025}, "at most 1024"),
        (CHAT, {"tool_choice": "required"}, "no function tools"),
        (CHAT, {"tools": [function()], "tool_choice": function(name="g")}, "not among the tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"n": 129}, "n: "),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"5": "much"}}, "logit_bias.5"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999 is unknown"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"top_logprobs": 3}, "needs logprobs"),
        (TEXT, {"suffix": "x"}, "suffix and /infill need a model"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"top_p": 1.5}, "top_p"),
        (TEXT, {"stream": "perhaps"}, "stream"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"stop": ["x"] * 65}, "at most 64"),
        (TEXT, {"stop": "x" * 1025}, "at most 1024"),
        (TEXT, {"stop_token_ids": [-1]}, "-1 is unknown"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "at most 128 choices"),
        (TEXT, {"prompt": [True]}, "prompt.0"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [[5], [CARD.vocab_size]]}, "unknown"),
        (TEXT, {"prompt": [2**70]}, "unknown"),
        (TEXT, {"prompt": [5] * 600}, "512 tokens, reply included, but the prompt has 600"),
        (TEXT, {"prompt": "x" * (2 << 20)}, "bytes"),
        (RESPONSES, {"input": user({"type": "input_image", "image_url": "data:,"})}, NO_IMAGES),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include: "),
        (RESPONSES, {"tools": [{"type": "computer"}]}, "Offer it as a function"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "Nothing is stored"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools.0.name: Field required"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": DEEP}}}, "64 deep"),
        (MESSAGES, {"messages": user(IMAGE)}, NO_IMAGES),
        (MESSAGES, {"messages": user({"type": "hologram"})}, "messages.0.content.0.type"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": DEEP}]}, "64 deep"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "needs a name"),
        (MESSAGES, {"stop_sequences": ["x"] * 65}, "at most 64"),
        (MESSAGES, {"system": " fox" * 600}, "prompt is too long: 615 tokens > 511 maximum"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "-1 is unknown"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named_and_reaches_no_worker(scripted, path, fields, said):
    assert said in refusal(scripted.http.post(path, json=GOOD.get(path, {}) | fields))
    assert scripted.engine.requests.empty()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt":"a","top_p":NaN}',
        b"[" * 9999,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_bad_body_is_refused(scripted, body):
    assert "body" in refusal(scripted.http.post(TEXT, content=body))


@pytest.mark.parametrize("text", ['"image/png"', "data:image/png", '{"url": "data:image/png"}'])
def test_a_long_text_that_mentions_an_image_is_blamed_for_its_length(scripted, text):
    parts = [{"type": "text", "text": words} for words in (text, "x" * (2 << 20))]
    error = scripted.http.post(CHAT, json={"messages": user(*parts)}).json()["error"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", GOOD)
def test_a_hopeless_prompt_is_not_tokenized_to_its_end(scripted, path, monkeypatch):
    seen, real, text = [], Tokenizer.encode_each, " fox" * 200_000
    monkeypatch.setattr(Tokenizer, "encode_each", lambda s, new: seen.extend(new) or real(s, new))
    body = {"messages": user({"type": "text", "text": text}), "prompt": text, "input": text}
    body = {name: body[name] for name in GOOD[path]}
    response = scripted.http.post(path, json=body)
    assert "512 tokens, reply included, but the prompt has far more" in refusal(response)
    assert ("prompt is too long" if path == MESSAGES else "context_length_ex") in response.text
    assert sum(map(len, seen)) < len(text) / 10


def test_unknown_routes_and_methods_have_the_same_shape(scripted):
    refusal(unknown := scripted.http.post("/v1/embeddings"), 404)
    assert "/openapi.json" in unknown.text
    refusal(scripted.http.get(TEXT), 405)
    refusal(scripted.http.post(f"{MESSAGES}/batches"), 404)


@pytest.mark.parametrize("path", GOOD)
def test_unknown_and_null_fields_are_ignored(scripted, path):
    idle = {"novelty": {"a": 1}, "user": "x", "store": True, "audio": None, "temperature": None}
    assert scripted.http.post(path, json=GOOD[path] | idle).status_code == 200


def test_a_body_from_a_windows_file_is_read(scripted):
    body = codecs.BOM_UTF8 + json.dumps(GOOD[TEXT], indent=1).replace("\n", "\r\n").encode()
    assert scripted.http.post(TEXT, content=body).json()["choices"][0]["text"] == "hello world"


def test_a_prompt_to_be_scored_must_fit_without_a_shift():
    body = {"prompt": [5] * (CARD.context + 1)}
    with ScriptedServer(replace(CARD, shifts=True)) as server:
        assert server.http.post(TEXT, json=body).is_success
        response = server.http.post(TEXT, json=body | {"echo": True, "logprobs": 1})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_request_that_is_found_bad_after_a_wait_gets_a_400(scripted, monkeypatch):
    def submit(request):
        scripted.engine.emit([Event(request.id, finish="error", error="No.", invalid=True)])

    monkeypatch.setattr(scripted.engine, "submit", submit)
    assert refusal(scripted.http.post(TEXT, json=GOOD[TEXT])) == "No."
