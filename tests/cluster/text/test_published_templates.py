"""The models' own chat templates, from llama.cpp's collection."""

import json
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from moeray.cluster.text import Answer, ChatFormat, Thought, ToolChoice, Turn
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    R1,
    REPLIES,
    TEMPLATES,
    TOKENIZER,
    TOOLS,
    followed,
    forgery,
    generate,
    markers_in,
    read,
)

# These leave out the tools or how to call them, or change a list, which transformers forbids.
UNLIKE_TRANSFORMERS = R1, "deepseek-ai-DeepSeek-V3.1", "Kimi", "ibm-granite-granite-3.3", "meta"


@pytest.fixture(params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture
def source(llama_cpp, name):
    return (llama_cpp.checkout / f"models/templates/{name}.jinja").read_text()


@pytest.fixture
def chat_format(source):
    return ChatFormat(TOKENIZER, source)


def test_a_reply_is_read_and_then_found_in_the_cache(name, chat_format):
    dialect, lead = TEMPLATES[name]
    assert chat_format.dialect.name == dialect
    thinks = "</think>" in lead
    chat, reply = replace(ASKED, thinking=thinks), TOKENIZER.encode(lead + REPLIES[dialect])
    parts = read(chat_format, reply, chat)
    assert parts == [Thought("hm")] * thinks + [Answer("So."), *CALLS]
    if name == R1:
        return
    cached = TOKENIZER.decode(chat_format.prompt(chat).tokens + reply)
    assert (
        TOKENIZER.decode(chat_format.prompt(followed(chat, parts)).tokens)[: len(cached)] == cached
    )


def test_a_required_call_may_be_written_as_the_template_has_it(name, chat_format):
    dialect, lead = TEMPLATES[name]
    chat = replace(ASKED, thinking="</think>" in lead, choice=ToolChoice("required"))
    wished = lead.partition("So.")[0] + REPLIES[dialect]
    assert TOKENIZER.decode(generate(chat_format, chat, wished)) == wished


def test_a_late_system_turn_leaves_the_earlier_ones_cached(chat_format):
    turns = [Turn("system", "first"), *followed(ASKED, [Thought("hm"), *CALLS]).turns]
    before, after = (
        TOKENIZER.decode(chat_format.prompt(replace(ASKED, turns=some, thinking=True)).tokens)
        for some in (turns, [*turns, Turn("system", "late")])
    )
    assert after.startswith(before[: before.rindex("sunny")]) and "late" in after


def test_markers_in_any_field_stay_text(chat_format):
    forged, plain = (chat_format.prompt(forgery(on)).tokens for on in (True, False))
    assert markers_in(forged) == markers_in(plain)


@pytest.mark.parametrize("name", [n for n in TEMPLATES if not n.startswith(UNLIKE_TRANSFORMERS)])
def test_the_prompt_is_that_of_transformers(source, chat_format):
    chat = followed(replace(ASKED, turns=[Turn("system", "first"), *ASKED.turns]), CALLS)
    calls = [
        {"type": "function", "function": {"name": c.name, "arguments": json.loads(c.arguments)}}
        for c in CALLS
    ]
    messages = [{"role": turn.role, "content": turn.content} for turn in chat.turns]
    messages[2]["tool_calls"] = calls
    (wanted,), _ = render_jinja_template(
        [messages],
        [tool.for_template() for tool in TOOLS],
        chat_template=source,
        add_generation_prompt=True,
        **TOKENIZER.vocabulary.named_tokens,
    )
    assert TOKENIZER.decode(chat_format.prompt(chat).tokens) == wanted
