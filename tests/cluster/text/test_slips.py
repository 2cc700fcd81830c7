"""Calls as models really write them, and calls that they only show."""

import json
from dataclasses import replace

import pytest

from moeray.cluster.text import Answer, Call, ToolChoice
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    NAMES,
    REPLIES,
    ROME,
    TOKENIZER,
    format_of,
    generate,
    read,
    spelled,
)
from tests.cluster.text.test_grammar import STRICT

every_dialect = pytest.mark.parametrize("name", NAMES)
OSLO = Call("weather", '{"city": "Oslo"}')
PAIR = [Call("weather", '{"city": "Rome"}'), OSLO]
QWEN = "<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n".format
GLM = "weather<arg_key>city</arg_key><arg_value>{}</arg_value>".format
JSON = '{{"name": "weather", "arguments": {{"city": "{}"}}}}'.format
DSML = '<｜DSML｜invoke name="weather">\n{}\n</｜DSML｜invoke>'.format
DEEPSEEK = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>".format
KIMI = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}".format


def both_ways(name, reply, chat=ASKED):
    """In whole tokens, and a byte at a time."""
    parts = read(format_of(name), reply, chat)
    pieces = [[p] if isinstance(p, int) else spelled(p) for p in TOKENIZER.split(reply)]
    assert read(format_of(name), [token for piece in pieces for token in piece], chat) == parts
    return parts


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        ("qwen3.5", f"<tool_call>\n{QWEN('Rome')}{QWEN('Oslo')}</tool_call>", PAIR),
        ("qwen3.5", f"{QWEN('Rome')}</tool_call>\n{QWEN('Oslo')}", PAIR),
        ("qwen3.5", f"<tool_call>{QWEN('Oslo')}".replace("</function>", "</tool_call>"), [OSLO]),
        ("qwen3.5", f"<tool_call>\n{JSON('Oslo')}\n</tool_call>", [OSLO]),
        ("qwen3.5", f"<tool_call><function=weather>{ROME}</function></tool_call>", CALLS[:1]),
        (
            "qwen3.5",
            f"<tool_call>{QWEN('Oslo')}</tool_call>".replace("</parameter>", "").replace(
                "\n\n", "\n"
            ),
            [OSLO],
        ),
        ("qwen3.5", QWEN("Oslo\n</parameter>").replace("=city", '="city"'), [OSLO]),
        (
            "qwen3.5",
            f"<tool_call>{QWEN('Oslo')}<function=now></function></tool_call>",
            [OSLO, CALLS[1]],
        ),
        ("glm-4.7", f"<tool_call>{GLM('Oslo')}</tool_call>".replace("</arg_value>", ""), [OSLO]),
        ("qwen3", f"<tool_call>{JSON('Rome')}\n<tool_call>{JSON('Oslo')}</tool_call>", PAIR),
        ("deepseek-v3.1", DEEPSEEK(f"weather<｜tool▁sep｜>{ROME}}}"), CALLS[:1]),
        ("deepseek-v3.1", DEEPSEEK(f"weather<｜tool▁sep｜>{OSLO.arguments[:-1]}"), [OSLO]),
        ("glm-4.7", f"<tool_call>{GLM('Rome')}{GLM('Oslo')}</tool_call>", PAIR),
        ("glm-4.5", f"<tool_call>{GLM('Oslo')}\nnow\n</tool_call>", [OSLO, CALLS[1]]),
        ("glm-4.5", f"<tool_call>weather\n{ROME}\n</tool_call>", CALLS[:1]),
        ("glm-4.7", f"<tool_call>{JSON('Oslo')}</tool_call>", [OSLO]),
        ("qwen3", f"<tool_call>\n{JSON('Rome')}\n{JSON('Oslo')}\n</tool_call>", PAIR),
        ("qwen3", f"<tool_call>\n```json\n{JSON('Oslo')}\n```\n</tool_call>", [OSLO]),
        ("qwen3", f"<tool_call>{JSON('Oslo')}}}\n</tool_call>", [OSLO]),
        ("qwen3", f"<tool_call>{JSON('Oslo')[:-1]}\n</tool_call>", [OSLO]),
        ("qwen3", f'<tool_call>{{"type": "function", "function": {JSON("Oslo")}}}', [OSLO]),
        ("deepseek-v3.2", f"<｜DSML｜function_calls>\n{DSML(ROME)}", CALLS[:1]),
        ("deepseek-v3.2", DSML('<｜DSML｜parameter name="city">Oslo</｜DSML｜parameter>'), [OSLO]),
        (
            "deepseek-v3.2",
            DSML(f'<｜DSML｜parameter name="arguments" string="false">{ROME}</｜DSML｜parameter>'),
            CALLS[:1],
        ),
        ("minimax-m2", "<invoke name=weather><parameter name='city'>Oslo</parameter>", [OSLO]),
        ("minimax-m2", '<minimax:tool_call><invoke name="now">\n</minimax:tool_call>', CALLS[1:]),
        ("minimax-m2", f'<invoke name="weather">{ROME}</invoke>', CALLS[:1]),
        ("deepseek-v3", DEEPSEEK(f"weather<｜tool▁sep｜>{ROME}"), CALLS[:1]),
        ("deepseek-v3", DEEPSEEK(f"function<｜tool▁sep｜>weather\n{ROME}"), CALLS[:1]),
        ("deepseek-v3.1", REPLIES["deepseek-v3"], CALLS),
        ("kimi-k2", KIMI("weather:3", ROME) + "<|tool_calls_section_end|>", CALLS[:1]),
        ("kimi-k2", KIMI("functions.weather", r'"{\"city\": \"Oslo\"}"'), [OSLO]),
    ],
)
def test_a_slip_with_one_reading_is_the_call(name, reply, calls):
    assert both_ways(name, f"So.\n{reply}") == [Answer("So."), *calls]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3.5", QWEN("Rome").replace("weather", "unknown").strip()),
        ("qwen3.5", QWEN("Rome\n</parameter>\n<parameter=city>\nOslo").strip()),
        ("minimax-m2", '<invoke name="unknown"></invoke>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": 1, "a": 2}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {}, "city": "Rome"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": {"b": 1, "c": 2}}</tool_call>'),
    ],
)
def test_one_with_several_readings_is_text(name, reply):
    assert both_ways(name, reply) == [Answer(reply)]


@pytest.mark.parametrize(
    ("name", "reply"),
    [("qwen3.5", QWEN("Rome").strip()), ("minimax-m2", '<invoke name="weather">')],
)
def test_a_slip_does_not_get_round_a_grammar(name, reply):
    chat = replace(ASKED, choice=ToolChoice("auto", ["now"]))
    assert both_ways(name, reply, chat) == [Answer(reply)]


@every_dialect
@pytest.mark.parametrize(
    "form",
    [
        "Like so:\n````xml\n{}\n````\nThat is all.",
        "- So:\n  ~~~\n{}\n  ~~~",
        "Use `{}` here.",
        "So: ````xml\n{}\n````\nDone.",
    ],
)
def test_a_call_inside_code_is_text_and_a_later_one_counts(name, form):
    shown = form.format(REPLIES[name])
    if name == "deepseek-v3" and form.startswith("Use"):
        pytest.skip("its own backticks end inline code")
    assert both_ways(name, shown) == [Answer(shown)]
    assert both_ways(name, f"{shown}\n{REPLIES[name]}") == [Answer(shown), *CALLS]


@every_dialect
def test_a_strict_tool_can_be_shown_too(name):
    shown = f"Like so:\n~~~\n{REPLIES[name]}\n~~~\nI have not run it."
    assert read(format_of(name), generate(format_of(name), STRICT, shown), STRICT) == [
        Answer(shown)
    ]


@pytest.mark.parametrize(
    "text", ["Run: ```sh\nls\n```", "```\nls```", "Use <function=weather> now."]
)
def test_a_call_that_text_follows_counts_after_loose_markup(text):
    wanted = [Answer(text), *CALLS, Answer("Done.")]
    assert both_ways("qwen3.5", f"{text}\n{REPLIES['qwen3.5']}\nDone.") == wanted


def test_a_value_may_hold_qwens_inner_tags():
    value = "<function>\n<parameter>x</parameter>\n</function>\n</api>"
    [call] = both_ways("qwen3.5", f"<tool_call>{QWEN(value)}</tool_call>")
    assert json.loads(call.arguments) == {"city": value}


@every_dialect
@pytest.mark.parametrize("text", ["```\nnever closed", "```py\nx = 1\n```", "It is `x`"])
def test_code_before_a_call_does_not_hide_it(name, text):
    assert both_ways(name, text + REPLIES[name]) == [Answer(text), *CALLS]
