"""Schemas as pydantic and zod write them, and the other kinds of constraint."""

import itertools
import json
import re
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import UUID4, Field, SecretStr, StringConstraints, create_model

from moeray.cluster.text import Answer, Call, Constraint
from moeray.cluster.text.rendering.call_writer import write_calls
from moeray.workers.engine import guide
from moeray.workers.engine.grammars import Grammars
from tests.cluster.text.dialects import ASKED, SIZE, format_of, sampler_for
from tests.cluster.text.test_grammar import fitting, reply, requiring, wide

ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
UUID = "123e4567-e89b-42d3-a456-426614174000"


def pydantic(kind):
    return create_model("M", x=(kind, ...)).model_json_schema()


def zod(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def record(names):
    return zod({"type": "object", "propertyNames": names, "additionalProperties": {"const": 1}})


def attempt(name, chat, value):
    """What comes of a model's wish to write it."""
    text = json.dumps({"x": value})
    if chat.constraint:
        return json.loads(reply(name, chat, text)[0].text)
    wished = write_calls(format_of(name).dialect, [Call("f", text)])
    return json.loads(reply(name, chat, wished)[0].arguments)


@pytest.mark.parametrize("name", ["answer", "qwen3", "glm-4.7", "qwen3.5", "deepseek-v3.2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({"type": "string"}), {"a": 1}, {"a": 2}),
        (record({"type": "string", "pattern": "^[ab]$"}), {"a": 1}, {"c": 1}),
        (pydantic(dict[Literal["a", "b"], Literal[1]]), {"b": 1}, {"c": 1}),
        (pydantic(dict[Annotated[str, StringConstraints(max_length=1)], bool]), {}, {"ab": True}),
        (pydantic(Annotated[str, Field(pattern="^a+$", max_length=3)] | None), "aa", "aaaa"),
        (pydantic(Path), "/a", None),
        (pydantic(SecretStr), "a", None),
        (pydantic(UUID4), UUID, UUID[:-1]),
        (pydantic(date), "2020-01-02", "2020-13-02"),
        (zod({"type": "string", "format": "email", "pattern": ZOD_EMAIL}), "a.b@c.de", None),
        (zod({"anyOf": [{"not": {}}, {"type": "string"}]}), "a", None),
        (zod({"anyOf": [{"const": 1}, {"type": "string", "pattern": "^(?!a)"}]}), 1, "a"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_it_is_enforced(name, schema, good, bad):
    chat = requiring(schema)
    if name == "answer":
        name, chat = "qwen3", replace(ASKED, tools=[], constraint=fitting(schema))
    assert attempt(name, chat, good) == {"x": good}
    if bad is not None:
        found = attempt(name, chat, bad)
        assert found != {"x": bad}
        jsonschema.validate(found, schema)


@pytest.mark.parametrize("name", ["qwen3", "glm-4.7"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"a": {"type": "string", "pattern": r"^(?=b)\w+\b"}}},
        {"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False},
        {"type": "object", "properties": {"a": {"pattern": "^[^]+$", "maximum": 1.7e308}}},
        {"$ref": "#/$defs/none"},
    ],
)
def test_a_tool_that_is_not_strict_is_required_all_the_same(name, schema):
    assert attempt(name, requiring(zod(schema), strict=False), {"a": "b"}) == {"x": {"a": "b"}}


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("regex", r"(fox|dog)/\d"),
        Constraint("choice", ["fox/1", "dog/2"]),
        Constraint("grammar", 'root ::= ("fox" | "dog") "/" [0-9]'),
        Constraint("grammar", 'start: ("fox" | "dog") "/" /[0-9]/'),
    ],
    ids=lambda constraint: constraint.kind,
)
def test_a_random_model_keeps_to_a_pattern_a_choice_or_a_grammar(constraint):
    chat = replace(ASKED, tools=[], constraint=constraint, thinking_budget=0)
    for seed in range(5):
        [answer] = reply("qwen3", chat, seed=seed)
        assert isinstance(answer, Answer) and re.fullmatch(r"(fox|dog)/[0-9]", answer.text)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^a{1000000}$"},
        {"type": "string", "pattern": "^((a{900}){900}){900}$"},
        {"type": "string", "pattern": "^(a{999}b){999}$"},
        {"const": "a" * 400_000},
        wide(800),
    ],
    ids=["a count", "nested counts", "hidden ones", "a constant", "optional keys"],
)
def test_a_dear_schema_is_compiled_once_and_gives_tokens(schema, monkeypatch):
    compiled, real = [], Grammars._started
    monkeypatch.setattr(Grammars, "_started", lambda s, g: compiled.append(g) or real(s, g))
    chat = replace(ASKED, tools=[], constraint=fitting(schema), thinking_budget=0)
    for seed in range(3):
        sampler = sampler_for(format_of("qwen3"), chat, seed)
        for position in range(10):
            sampler.choose(np.zeros(SIZE, np.float32), position)
        assert sampler.failure is None
    assert len(compiled) == 1


def test_a_grammar_that_takes_too_long_for_each_token_is_given_up(monkeypatch):
    monkeypatch.setattr(guide.time, "thread_time", itertools.count(step=0.25).__next__)
    sampler = sampler_for(
        format_of("qwen3"), replace(ASKED, constraint=Constraint("regex", "a{99}"))
    )
    failures = []
    for position in range(6):
        sampler.choose(np.arange(SIZE, 0, -1, np.float32), position)
        failures.append(sampler.failure)
    assert failures[0] is None and "takes too long" in failures[-1]
