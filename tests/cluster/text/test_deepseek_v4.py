"""The built-in templates of DeepSeek V4 and V4.1."""

from dataclasses import replace
from itertools import product

import pytest

from moeray.cluster.text import Answer, ChatFormat, Conversation, Thought, Tokenizer, Turn
from moeray.cluster.text.rendering.deepseek_v4_template import TEMPLATES
from moeray.workers.errors import UserError
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    REPLIES,
    TOKENIZER,
    TOOLS,
    built_in,
    followed,
    forgery,
    markers_in,
    published,
    read,
)

BOS = "<｜begin▁of▁sentence｜>"
LOOP = followed(ASKED, [Thought("hm"), Answer("So."), *CALLS]).turns
TALK = [Turn("user", "a"), Turn("assistant", "b", "hm"), Turn("user", "c"), Turn("user", "d")]


def text_of(chat_format, chat):
    return TOKENIZER.decode(chat_format.prompt(chat).tokens)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "file"), [("deepseek-v4", "V4"), ("deepseek-v4-0731", "V4-Flash-0731")]
)
def test_a_folder_is_prompted_as_its_gguf_is(request, name, file):
    source = published(request, f"deepseek-ai-DeepSeek-{file}").replace("bos_token", repr(BOS))
    converted, systems = ChatFormat(TOKENIZER, source), [Turn("system", "s"), Turn("system", "t")]
    efforts = None, "none", "low", "medium", "high", "xhigh", "max"
    chats = [(systems + LOOP + TALK, TOOLS), (systems[:1] + LOOP, TOOLS), (TALK, [])]
    for (turns, tools), effort, drops in product(chats, efforts, (False, True)):
        chat = Conversation(turns, tools, effort=effort, variables={"drop_thinking": drops})
        assert text_of(built_in(name), chat) == text_of(converted, chat)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("thinks", [True, False])
def test_a_reply_is_read_and_then_found_in_the_cache(name, thinks):
    chat_format, chat = built_in(name), replace(ASKED, thinking=thinks)
    assert chat_format.dialect.name == name.removesuffix("-0731")
    reply = f"{'hm</think>' * thinks}So.\n\n{REPLIES[chat_format.dialect.name]}"
    parts = read(chat_format, reply, chat)
    assert parts == [Thought("hm")] * thinks + [Answer("So."), *CALLS]
    *earlier, first, second = followed(chat, parts).turns
    later = replace(chat, turns=[*earlier, replace(second, content="noon"), first])
    assert text_of(chat_format, later) == (
        f"{text_of(chat_format, chat)}{reply}<｜end▁of▁sentence｜><｜User｜>"
        "<tool_result>sunny</tool_result>\n\n<tool_result>noon</tool_result>"
        f"<｜Assistant｜>{'<think>' if thinks else '</think>'}"
    )


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({}, 75),
        ({"effort": "minimal"}, 50),
        ({"effort": "medium"}, 75),
        ({"effort": "max"}, 100),
        ({"variables": {"reasoning_effort": 7}}, 7),
    ],
)
def test_v4_1_states_its_effort_as_a_number(settings, level):
    chat = Conversation([Turn("system", "s"), *ASKED.turns], **settings)
    assert text_of(built_in("deepseek-v4.1"), chat) == (
        f"{BOS}<｜System｜>Reasoning Effort: {level} (range 1-100, the higher the value, the more "
        "thorough the reasoning)\n\ns<｜User｜>hello<｜Assistant｜><think>"
    )


def test_v4_1_refuses_a_number_out_of_range():
    with pytest.raises(UserError, match="1 to 100"):
        built_in("deepseek-v4.1").prompt(replace(ASKED, variables={"reasoning_effort": 101}))


def test_v4_1_has_a_marker_for_a_late_system_turn():
    chat = Conversation([*ASKED.turns, Turn("system", "late")], thinking=False)
    wanted = f"{BOS}<｜User｜>hello<｜System｜>late<｜Assistant｜></think>"
    assert text_of(built_in("deepseek-v4.1"), chat) == wanted


@pytest.mark.parametrize("name", TEMPLATES)
def test_markers_in_any_field_stay_text(name):
    chats = (replace(forgery(on), effort="max") for on in (True, False))
    forged, plain = (built_in(name).prompt(chat).tokens for chat in chats)
    assert markers_in(forged) == markers_in(plain)


def test_a_checkpoints_own_template_comes_first():
    vocabulary = replace(TOKENIZER.vocabulary, chat_template="own", chat_format="deepseek-v4.1")
    assert text_of(ChatFormat(Tokenizer(vocabulary)), Conversation([])) == "own"
