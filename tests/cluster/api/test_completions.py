import json
import random
import socket

import openai
import pytest

from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import UserError
from tests.cluster.scripted import CARD, EOS_ID, ScriptedServer, tokens_of
from tests.support.text import awkward_texts

HI = [{"role": "user", "content": "hello"}]


def chat(server, **fields):
    return server.client.chat.completions.create(**{"model": CARD.name, "messages": HI} | fields)


def complete(server, **fields):
    return server.client.completions.create(**{"model": CARD.name, "prompt": "hello"} | fields)


def test_a_chat_is_rendered_and_answered(scripted):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "hi"}, {"role": "user", "content": parts}]
    reply = chat(scripted, messages=messages)
    prompt = tokens_of(
        "<|bos|><|turn|>system\nhi<|eos|><|turn|>user\na\nb<|eos|><|turn|>assistant\n"
    )
    assert scripted.engine.requests.get().prompt == prompt
    type(reply).model_validate(reply.to_dict())  # the client itself does not validate
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "hello world",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 3)
    assert reply.usage.prompt_tokens_details.cached_tokens == 1


def test_a_reply_can_be_sent_back_as_the_client_holds_it(scripted):
    message = chat(scripted).choices[0].message.model_dump()
    assert chat(scripted, messages=[*HI, message, *HI]).choices[0].finish_reason == "stop"


def test_a_marker_in_a_message_stays_text(scripted):
    chat(scripted, messages=[{"role": "user", "content": "<|eos|>"}])
    assert scripted.engine.requests.get().prompt.count(EOS_ID) == 1


def test_a_stream_opens_with_the_role_and_ends_with_the_usage(scripted):
    chunks = list(chat(scripted, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    *choices, usage = chunks
    assert choices[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].delta.content for c in choices] == ["", "hello", " world", ""]
    assert [c.choices[0].finish_reason for c in choices] == [None, None, None, "stop"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 3)


def test_streamed_and_whole_replies_are_the_text_before_the_stop(scripted):
    rng = random.Random(0)
    for text in awkward_texts(25):
        text += "\u2028."
        scripted.engine.script = [*tokens_of(text), EOS_ID]
        stop = text[(at := rng.randrange(len(text) + 3)) : at + 3] or "absent"
        fields = {"stop": stop, "max_tokens": 500, "logprobs": 1}
        whole = complete(scripted, **fields).choices[0]
        chunks = [chunk.choices[0] for chunk in complete(scripted, stream=True, **fields)]
        assert whole.text == "".join(chunk.text for chunk in chunks) == text.partition(stop)[0]
        assert whole.logprobs.text_offset == [c.logprobs.text_offset[0] for c in chunks]


def test_a_stop_string_cancels_the_rest(scripted):
    scripted.engine.script = tokens_of("the quick brown fox")
    reply = chat(scripted, stop=["ck br"])
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("the qui", 3)
    assert f"chatcmpl-{scripted.engine.cancelled.get(timeout=30)}" == f"{reply.id}-0"


@pytest.mark.parametrize("prompt", [[5, 6], [[5, 6]]])
def test_token_ids_pass_unchanged(scripted, prompt):
    scripted.engine.script = [EOS_ID, *tokens_of("hello world")]
    reply = complete(scripted, prompt=prompt, max_tokens=2, extra_body={"ignore_eos": True})
    assert scripted.engine.requests.get().prompt == [5, 6]
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("hello", "length")


def test_sampling_comes_from_the_request_then_from_the_checkpoint(scripted):
    extra = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2, "cache_salt": "é"}
    extra["logit_bias"] = {"5": -100}
    chat(
        scripted, seed=0, temperature=0, presence_penalty=1, frequency_penalty=-1, extra_body=extra
    )
    request = scripted.engine.requests.get()
    assert request.sampling == Sampling(0, 0, 7, 0.95, 0.1, 1, -1, 1.2, None, ((5, -100),))
    assert (request.max_tokens, request.cache_salt) == (None, "é")


def test_the_servers_seed_makes_unseeded_requests_repeatable():
    def seeds(seed):
        with ScriptedServer(seed=seed) as server:
            return [chat(server) and server.engine.requests.get().sampling.seed for _ in range(2)]

    first = seeds(1)
    assert first[0] != first[1] and first == seeds(1) != seeds(None)


def test_logprobs_keep_the_bytes_of_a_split_character(scripted):
    scripted.engine.script = tokens = tokens_of("Ω!")
    entries = (
        chat(scripted, logprobs=True, top_logprobs=2, max_tokens=3).choices[0].logprobs.content
    )
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Ω!"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -1.5]
    found = complete(scripted, logprobs=2, max_tokens=3).choices[0].logprobs
    assert (found.tokens, found.text_offset) == (["bytes:\\xce", "bytes:\\xa9", "!"], [0, 1, 1])
    assert [len(top) for top in found.top_logprobs] == [2, 2, 2]
    reply = complete(
        scripted, logprobs=0, max_tokens=1, extra_body={"return_tokens_as_token_ids": True}
    )
    assert reply.choices[0].logprobs.tokens == [f"token_id:{tokens[0]}"]
    assert reply.choices[0].logprobs.top_logprobs == [{f"token_id:{tokens[0]}": -0.5}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_any_token_cancels(scripted, stream):
    scripted.engine.script = []
    body = json.dumps({"prompt": "hello", "stream": stream})
    with socket.create_connection(("127.0.0.1", scripted.http.base_url.port)) as client:
        head = f"POST /completions HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        request = scripted.engine.requests.get(timeout=30)
    assert scripted.engine.cancelled.get(timeout=30) == request.id


@pytest.mark.parametrize(("failure", "status"), [("unavailable", 503), ("error", 500)])
def test_a_reply_that_breaks_off_is_an_error(scripted, failure, status):
    scripted.engine.script, scripted.engine.failure = tokens_of("hello"), failure
    with pytest.raises(openai.APIStatusError, match="It broke") as caught:
        chat(scripted)
    assert caught.value.status_code == status
    stream = complete(scripted, stream=True)
    assert next(stream).choices[0].text == "hello"
    with pytest.raises(openai.APIError, match="It broke"):
        next(stream)


def test_each_of_n_replies_has_its_own_seed_and_the_prompt_counts_once(scripted):
    reply = chat(scripted, n=3, seed=8)
    requests = [scripted.engine.requests.get() for _ in range(3)]
    assert len({request.sampling.seed for request in requests}) == 3
    assert [(c.index, c.message.content) for c in reply.choices] == [
        (index, "hello world") for index in range(3)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(requests[0].prompt),
        9,
    )
    with scripted.client.chat.completions.stream(model=CARD.name, messages=HI, n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(c.message.content, c.finish_reason) for c in choices] == [("hello world", "stop")] * 3


def test_if_one_of_n_is_refused_the_others_are_cancelled(scripted, monkeypatch):
    scripted.engine.script, submit = [], scripted.engine.submit

    def fill_up(request):
        submit(request)
        scripted.engine.refusal = UserError("It will not do.")

    monkeypatch.setattr(scripted.engine, "submit", fill_up)
    with pytest.raises(openai.BadRequestError):
        chat(scripted, n=2)
    assert scripted.engine.cancelled.get(timeout=30) == scripted.engine.requests.get().id


def test_several_prompts_are_echoed_in_order(scripted):
    reply = complete(scripted, prompt=["a ", "b "], n=2, echo=True)
    assert [c.text for c in reply.choices] == ["a hello world"] * 2 + ["b hello world"] * 2
    assert (reply.choices[0].logprobs, reply.usage.prompt_tokens) == (None, 6)
    assert not scripted.engine.requests.get().scores_prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(scripted, max_tokens, stream):
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "stream": stream}
    reply = complete(scripted, prompt="the<|turn|> fox", **fields)
    [choice] = next(reply).choices if stream else reply.choices
    found, count = choice.logprobs, 4 + max_tokens
    assert (choice.text, choice.finish_reason) == (
        "the<|turn|> fox" + "hello" * max_tokens,
        "length",
    )
    assert found.tokens == ["<|bos|>", "the", "<|turn|>", " fox", "hello"][:count]
    assert found.token_logprobs == [None, -1, -2, -3, -0.5][:count]
    assert found.text_offset == [0, 0, 3, 11, 15][:count]
    assert found.top_logprobs[:2] == [None, {"<|bos|>": -0.25, "the": -1}]


def test_usage_can_come_with_every_chunk(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(complete(scripted, stream=True, stream_options=options))
    assert all(chunk.usage.completion_tokens for chunk in chunks)


def test_a_final_message_can_be_continued(scripted):
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    chat(scripted, messages=[*HI, {"role": "assistant", "content": "the"}], extra_body=extra)
    assert scripted.prompt().endswith("hello<|eos|><|turn|>assistant\nthe")


def test_tokenize_gives_the_prompt_that_a_chat_gets_and_detokenize_its_text(scripted):
    chat(scripted)
    tokens = scripted.engine.requests.get().prompt
    found = scripted.http.post("/tokenize", json={"messages": HI}).json()
    assert found == {
        "count": len(tokens),
        "max_model_len": 512,
        "tokens": tokens,
        "token_strs": None,
    }
    text = scripted.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == "<|bos|><|turn|>user\nhello<|eos|><|turn|>assistant\n"


def test_tokenize_takes_text_longer_than_the_context(scripted):
    body = {"prompt": " fox" * 600, "return_token_strs": True}
    for special, start in ((True, ["<|bos|>"]), (False, [])):
        found = scripted.http.post("/tokenize", json=body | {"add_special_tokens": special}).json()
        assert found["token_strs"] == start + [" fox"] * 600


def test_only_the_served_model_is_known(scripted):
    assert [model.id for model in scripted.client.models.list()] == [CARD.name]
    assert scripted.client.models.retrieve(CARD.name).max_model_len == CARD.context
    with pytest.raises(openai.NotFoundError, match="modèle"):
        chat(scripted, model="other")
