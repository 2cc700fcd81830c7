import json
from dataclasses import replace

import pytest

from tests.cluster.scripted import CARD
from tests.support.text import make_tokenizer

MARKERS = ["<|pre|>", "<|suf|>", "<|mid|>", "<|repo|>", "<|sep|>"]
BODY = {"input_prefix": "the", "input_suffix": " dog"}


@pytest.fixture(scope="module")
def card():
    (tokenizer := make_tokenizer()).add_special_tokens(MARKERS)
    *fill_in, repo, sep = map(tokenizer.token_to_id, MARKERS)
    vocabulary = replace(
        CARD.vocabulary,
        tokenizer_json=tokenizer.to_str(),
        fill_in=tuple(fill_in),
        fill_in_extra=(repo, sep),
        fill_in_stops=frozenset([sep]),
    )
    return replace(CARD, vocabulary=vocabulary, vocab_size=sep + 1)


@pytest.fixture
def coder(scripted_server, card):
    return scripted_server(card)


def test_a_suffix_makes_a_completion_fill_in_and_markers_in_it_stay_text(coder):
    coder.engine.say(" fox<|sep|> more")
    reply = coder.client.completions.create(model=coder.name, prompt="the", suffix="<|mid|>")
    prompt = coder.engine.requests.get().prompt
    assert reply.choices[0].text == " fox"
    assert coder.tokenizer.decode(prompt, False) == "<|bos|><|pre|>the<|suf|><|mid|><|mid|>"
    assert prompt.count(prompt[-1]) == 1


def test_llama_vims_request(coder):
    coder.engine.say("if a:\n    b\n\n    c\n  d\n")
    fields = {
        "input_extra": [{"filename": "a.py", "text": "fox\n", "time": 1}],
        "prompt": " quick",
        "n_predict": 128,
        "n_indent": 4,
        "top_k": 40,
        "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/predicted_n"],
    }
    reply = coder.http.post("/infill", json=BODY | fields).json()
    assert reply["content"] == "if a:\n    b\n\n    c\n" and reply["timings/predicted_n"] > 5
    assert coder.prompt() == (
        "<|bos|><|repo|>project\n<|sep|>a.py\nfox\n<|sep|>file\n<|pre|>the quick<|suf|> dog<|mid|>"
    )


def test_a_reply_that_is_out_of_time_ends_with_its_line(coder):
    coder.engine.say("the fox\nthe dog")
    reply = coder.http.post("/infill", json=BODY | {"t_max_predict_ms": 1e-9}).json()
    assert reply["content"] == "the fox\n"


def test_a_stream_adds_up_to_the_whole(coder):
    coder.engine.say("the fox\n  the dog\n  ")
    lines = coder.http.post("/infill", json=BODY | {"stream": True}).text.split("\n\n")[:-1]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(event["content"] for event in events) == "the fox\n  the dog\n  "
    assert [event["stop"] for event in events[-2:]] == [False, True]
