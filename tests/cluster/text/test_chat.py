from dataclasses import replace
from typing import get_args

import pytest
import transformers

from moeray.cluster.settings import Effort
from moeray.cluster.text import Answer, Call, ChatFormat, Conversation, Tokenizer, ToolChoice, Turn
from moeray.workers.errors import UserError
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    NAMES,
    REPLIES,
    TOKENIZER,
    TOOLS,
    followed,
    forgery,
    format_of,
    markers_in,
    read,
)
from tests.support.text import BOS

every_dialect = pytest.mark.parametrize("name", NAMES)


def text_of(chat_format, chat):
    return TOKENIZER.decode(chat_format.prompt(chat).tokens)


@every_dialect
def test_a_reply_that_comes_back_extends_the_cached_tokens(name):
    chat_format, chat = format_of(name), replace(ASKED, thinking=True)
    reply = TOKENIZER.encode(f"the fox</think>Let me see.{REPLIES[name]}<|eos|>")
    cached = chat_format.prompt(chat).tokens + reply
    later = followed(chat, read(chat_format, reply, chat))
    assert chat_format.prompt(later).tokens[: len(cached)] == cached


@pytest.mark.parametrize(("name", "kept"), [("kimi-k2", True), ("qwen3", False)])
def test_arguments_come_back_spaced_as_the_model_wrote_them(name, kept):
    """Kimi's are given out as written. Qwen's are always spaced, whatever a client does."""
    compact = '{"city":"Rome","days":2}'
    later = followed(ASKED, [Call("weather", compact)])
    assert (compact if kept else CALLS[0].arguments) in text_of(format_of(name), later)


@every_dialect
@pytest.mark.parametrize("arguments", ["", "{", "[1]", '{"a": NaN}', '{"a": "\\ud83d"}', "[" * 999])
def test_a_garbled_call_in_the_history_is_no_error(name, arguments):
    assert "sunny" in text_of(format_of(name), followed(ASKED, [Call("weather", arguments)]))


@every_dialect
def test_markers_in_any_field_stay_text(name):
    chat_format = format_of(name)
    forged, plain = (chat_format.prompt(forgery(on)).tokens for on in (True, False))
    assert markers_in(forged) == markers_in(plain)


def test_kimi_is_shown_its_own_ids_and_results_in_the_order_of_their_calls():
    template = (
        "{# <|tool_calls_section_begin|> #}{{ tools | tojson }}{% for m in messages %}"
        "{{ m.content }}{% for c in m.tool_calls %}[{{ c.id }} {{ c.function.name }}]{% endfor %}"
        "{% if m.tool_call_id %}({{ m.tool_call_id }}){% endif %}{% endfor %}"
    )
    turns = [
        Turn("assistant", calls=[Call("a", "{}", "call_ab12"), Call("b", "{}", "call_cd34")]),
        Turn("tool", "B", call_id="call_cd34"),
        Turn("tool", "A", call_id="call_ab12"),
        Turn("assistant", calls=[Call("c", "{}", "call_ab12")]),
        Turn("tool", "C", call_id="call_ab12"),
    ]
    assert text_of(ChatFormat(TOKENIZER, template), Conversation(turns)) == (
        "null[functions.a:0 a][functions.b:1 b]A(functions.a:0)B(functions.b:1)"
        "[functions.c:2 c]C(functions.c:2)"
    )


@pytest.mark.parametrize(
    "start",
    [
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}",
    ],
)
def test_a_late_system_turn_follows_the_earlier_ones_where_the_template_would_not(start):
    rest = "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.content }}{% endfor %}"
    chat_format = ChatFormat(TOKENIZER, start + rest)
    turns = [Turn("system", "first"), Turn("user", "hello"), Turn("assistant", "world")]
    for earlier in (turns[:2], turns):
        before = text_of(chat_format, Conversation(earlier))
        after = text_of(chat_format, Conversation([*earlier, Turn("system", "late")]))
        assert after.startswith(before) and after.endswith("late")


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, "//False"),
        ({"effort": "high"}, "True/high/False"),
        ({"effort": "none"}, "False//False"),
        ({"effort": "low", "thinking": False}, "False//False"),
        ({"variables": {"thinking": True, "clear_thinking": True}}, "True//True"),
    ],
)
def test_what_the_template_is_told_about_thinking(settings, shown):
    template = "{{ enable_thinking }}/{{ reasoning_effort }}/{{ clear_thinking }}"
    assert text_of(ChatFormat(TOKENIZER, template), Conversation([], **settings)) == shown


# As GLM-5.3 does: it always thinks, and takes any level that it does not know for the highest.
FALLS_BACK = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}<think>"
REFUSES = (
    "{% set level = reasoning_effort or 'xhigh' %}{{ thinking and level }}"
    "{{ raise_exception('no') if level not in ('low', 'medium', 'xhigh') }}"
)


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (FALLS_BACK, "low low low high high high max"),
        (REFUSES, "False low low medium xhigh xhigh xhigh"),
        ("{{ thinking and reasoning_effort }}", "False minimal low medium high xhigh max"),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest(template, shown):
    chat_format = ChatFormat(TOKENIZER, template)
    texts = [text_of(chat_format, Conversation([], effort=level)) for level in get_args(Effort)]
    assert " ".join(texts).replace("<think>", "") == shown


@every_dialect
@pytest.mark.parametrize("half", ["\ud83d", "\\ud83d"])
def test_half_a_surrogate_pair_in_a_call_costs_only_that_character(name, half):
    chat = followed(ASKED, [Answer("\ud83d"), Call("f", f'{{"a": "kept {half}"}}')])
    assert "kept " in text_of(format_of(name), chat)


@pytest.mark.parametrize("template", ["{{ bos_token }}hello", "hello"])
@pytest.mark.parametrize("adds", [True, False])
def test_a_vocabulary_that_adds_a_bos_gets_exactly_one(template, adds):
    bos = TOKENIZER.marker_ids[BOS]
    tokenizer = Tokenizer(replace(TOKENIZER.vocabulary, prefix_ids=(bos,) * adds))
    tokens = ChatFormat(tokenizer, template).prompt(Conversation(ASKED.turns)).tokens
    assert tokens == [bos] * (adds or "bos" in template) + TOKENIZER.encode("hello")


def test_only_an_assistant_can_be_continued():
    with pytest.raises(UserError, match="continued"):
        format_of("qwen3").prompt(replace(ASKED, continued=True))


def test_granite_is_prompted_as_transformers_does_it(tokenizer, granite):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(granite)
    messages = [
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": REPLIES["granite-3.1"]},
        *[{"role": "tool", "content": "sunny"}] * 2,
    ]
    tools = [tool.for_template() for tool in TOOLS]
    wanted = reference.apply_chat_template(messages, tools, add_generation_prompt=True).input_ids
    assert ChatFormat(tokenizer).prompt(followed(ASKED, CALLS)).tokens == wanted


def test_granite_is_not_shown_tools_that_it_cannot_be_kept_from(tokenizer):
    """It spells its marker out, so there is no token to ban."""
    chat_format, chat = ChatFormat(tokenizer), replace(ASKED, choice=ToolChoice("none"))
    assert chat_format.prompt(chat) == chat_format.prompt(replace(ASKED, tools=[]))
