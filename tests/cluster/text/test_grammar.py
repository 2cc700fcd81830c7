import json
import math
import random
from dataclasses import replace

import jsonschema
import pytest

from moeray.cluster.text import Answer, Call, Constraint, Thought, Tool, ToolChoice, limits
from moeray.cluster.text.rendering.call_writer import write_calls
from moeray.workers.errors import UserError
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    NAMES,
    REPLIES,
    TOKENIZER,
    TOOLS,
    format_of,
    generate,
    read,
    sampler_for,
)

every_dialect = pytest.mark.parametrize("name", NAMES)
REQUIRED = replace(ASKED, choice=ToolChoice("required"))
STRICT = replace(ASKED, tools=[replace(tool, strict=True) for tool in TOOLS])
EDIT = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["add", "1", None]},
        "größe": {"type": "integer", "minimum": 3, "maximum": 90},
        "again": {"$ref": "#/properties/count"},
        "count": {"type": "integer", "minimum": -2, "maximum": 2},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
        "dry": {"type": "boolean"},
    },
    "required": ["mode", "again", "spans"],
    "additionalProperties": False,
    "$defs": {
        "span": {
            "type": "object",
            "properties": {"text": {"type": "string", "maxLength": 5}},
            "required": ["text"],
            "additionalProperties": False,
        }
    },
}


def fitting(schema):
    return Constraint("json", schema)


def reply(name, chat, wished="", seed=0):
    return read(format_of(name), generate(format_of(name), chat, wished, seed), chat)


def requiring(schema, strict=True):
    return replace(REQUIRED, tools=[Tool("f", None, schema, strict)])


@every_dialect
def test_a_random_model_makes_the_named_call_with_valid_arguments(name):
    tools = [*TOOLS, Tool("edit", None, EDIT, strict=True)]
    chat = replace(ASKED, tools=tools, choice=ToolChoice("required", ["edit"]), thinking_budget=0)
    for seed in range(8):
        calls = reply(name, chat, seed=seed)
        assert {call.name for call in calls} == {"edit"}
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), EDIT)
    for mode in EDIT["properties"]["mode"]["enum"]:
        call = Call(
            "edit",
            json.dumps({"mode": mode, "again": -2, "spans": [{"text": "é"}]}, ensure_ascii=False),
        )
        assert reply(name, chat, write_calls(format_of(name).dialect, [call])) == [call]


@every_dialect
@pytest.mark.parametrize("chat", [REQUIRED, STRICT, replace(ASKED, constraint=fitting(EDIT))])
def test_a_model_that_calls_properly_is_left_alone(name, chat):
    wished = f"<think>the fox</think>\n\n{REPLIES[name]}".replace("Rome", "a <b> </c")
    assert TOKENIZER.decode(generate(format_of(name), chat, wished)) == wished


@every_dialect
def test_strict_tools_leave_the_text_free_and_hold_the_calls(name):
    assert reply(name, STRICT, "Is 1 < 2?") == [Answer("Is 1 < 2?")]
    assert reply(name, STRICT, f"I <3 it.\n{REPLIES[name]}") == [Answer("I <3 it."), *CALLS]
    days = {"type": "object", "properties": {"days": {"const": 7}}, "required": ["days"]}
    chat = replace(ASKED, tools=[Tool("weather", None, days, strict=True)])
    assert json.loads(reply(name, chat, REPLIES[name])[0].arguments) == {"days": 7}


ENV = Tool("env", None, {"type": "object", "additionalProperties": {"type": "string"}})


@every_dialect
def test_a_strict_tool_leaves_the_others_arguments_alone(name):
    chat = replace(ASKED, tools=[TOOLS[0], ENV, replace(TOOLS[1], strict=True)])
    calls = [Call("weather", '{"days": 2, "city": "a <b>", "x": [1]}'), Call("env", '{"A": "5"}')]
    assert reply(name, chat, write_calls(format_of(name).dialect, calls)) == calls


@every_dialect
@pytest.mark.parametrize("schema", [ENV.parameters, {"type": "object"}])
def test_a_schema_that_describes_no_keys_takes_any(name, schema):
    call = Call("f", '{"B": "b", "A": "a"}')
    assert reply(name, requiring(schema), write_calls(format_of(name).dialect, [call])) == [call]


@every_dialect
def test_only_allowed_tools_can_be_called(name):
    chat = replace(ASKED, choice=ToolChoice("auto", ["now"]))
    assert reply(name, chat, "the fox") == [Answer("the fox")]
    sampled = generate(format_of(name), chat, write_calls(format_of(name).dialect, CALLS[:1]))
    assert "weather" not in [getattr(p, "name", "") for p in read(format_of(name), sampled, chat)]


def test_an_answer_fits_its_schema_after_a_thought_of_limited_length():
    chat = replace(ASKED, tools=[], constraint=fitting(EDIT), thinking=True, thinking_budget=2)
    thought, answer = reply("qwen3", chat, "the quick brown fox")
    assert thought == Thought("the quick")
    jsonschema.validate(json.loads(answer.text), EDIT)


def test_an_answer_may_be_compact_or_indented_but_not_padded():
    chat, value = (
        replace(ASKED, tools=[], constraint=fitting({"type": "object"})),
        {"a": [1, {"b": None}]},
    )
    for text in (json.dumps(value, indent=4), json.dumps(value, separators=(",", ":"))):
        assert reply("qwen3", chat, text) == [Answer(text)]
    chat = replace(chat, constraint=fitting(EDIT))
    assert "\n\n" not in reply("qwen3", chat, "{" + "\n" * 20)[0].text


def test_no_effort_ends_a_thought_that_the_template_cannot_prevent():
    parts = reply("qwen3", replace(ASKED, effort="none"), "<think>the quick brown fox")
    assert parts == [Answer(" quick brown fox")]


@every_dialect
def test_with_no_choice_of_tools_none_can_be_called(name):
    chat = replace(ASKED, choice=ToolChoice("none"))
    assert format_of(name).prompt(chat) == format_of(name).prompt(ASKED)  # so it stays cached
    tokens = generate(format_of(name), chat, REPLIES[name])
    assert not TOKENIZER.decode(tokens).startswith(REPLIES[name][:11])
    assert not any(isinstance(part, Call) for part in read(format_of(name), tokens, chat))


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    schema = {"properties": {"x": {"type": "array", "maxItems": 0, "uniqueItems": True}}}
    for name in ("qwen3", "glm-4.7"):
        assert (
            reply(name, replace(requiring(schema, strict=False), thinking_budget=0))[0].name == "f"
        )
        with pytest.raises(UserError, match="uniqueItems"):
            reply(name, requiring(schema))


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def wide(count):
    return {"properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (requiring({"properties": {"x": {"type": "string", "format": "ipv6"}}}), "ipv6"),
        (replace(ASKED, constraint=fitting({"pattern": "(?=a)"})), "look-around"),
        (requiring({"properties": {"x": {"type": ["string", "integer"]}}}), "string or number"),
        (requiring({"oneOf": [{"required": ["x"]}]}), "oneOf"),
        (requiring({"required": ["x"]}), "undescribed x"),
        (replace(ASKED, constraint=fitting({"not": {"type": "null"}})), "not"),
        (replace(ASKED, constraint=fitting({"type": 5})), "cannot be enforced"),
        (replace(ASKED, constraint=fitting(nested(limits.MAX_DEPTH + 1))), "levels deep"),
        (replace(ASKED, tools=[Tool("f", None, nested(500))]), "levels deep"),
        (requiring(wide(limits.MAX_KEYS + 1)), "keys in one object"),
        (replace(ASKED, constraint=fitting({"enum": [0] * limits.MAX_VALUES})), "values"),
        (
            replace(ASKED, constraint=fitting({"const": "a" * limits.MAX_GRAMMAR_CHARACTERS})),
            "characters",
        ),
        (replace(REQUIRED, tools=[]), "no function tools"),
        (replace(ASKED, choice=ToolChoice("required", ["other"])), "'other'"),
    ],
)
def test_refusals_name_their_cause(chat, cause):
    with pytest.raises(UserError, match=cause):
        reply("glm-4.7", chat)


@pytest.mark.parametrize("name", ["qwen3", "glm-4.7", "deepseek-v3.2"])
def test_any_json_as_a_schema_is_enforced_or_refused(name):
    rng = random.Random(name)
    keys = "type properties required enum const $ref anyOf allOf items $defs x-guidance /\x7f🙂"
    leaves = ["string", "object", "null", "#", "#/$defs/type", "", 1, math.inf, None, True]

    def anything(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(leaves)
        values = [anything(depth - 1) for _ in range(rng.randrange(4))]
        return values if rng.random() < 0.2 else {rng.choice(keys.split()): v for v in values}

    outcomes = set()
    for _ in range(300):
        chat = requiring(
            {"properties": {"x": anything(3)}, "$defs": anything(2)}, rng.random() < 0.5
        )
        try:
            outcomes.add(bool(sampler_for(format_of(name), chat)))
        except UserError:
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["qwen3", "glm-4.7"])
def test_schemas_at_the_limits_are_enforced(name):
    schema = wide(limits.MAX_KEYS) | {"$defs": nested(limits.MAX_DEPTH - 1)}
    call = Call("f", '{"p0": 1, "p999": 2}')
    wished = write_calls(format_of(name).dialect, [call])
    assert reply(name, requiring(schema), wished) == [call]
