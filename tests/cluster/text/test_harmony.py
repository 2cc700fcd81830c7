"""gpt-oss's channels."""

import json
import random
from dataclasses import replace
from typing import get_args

import jsonschema
import pytest

from moeray.cluster.settings import Effort
from moeray.cluster.text import (
    Answer,
    Call,
    ChatFormat,
    Constraint,
    Conversation,
    Thought,
    Tool,
    ToolChoice,
    Turn,
)
from moeray.workers.errors import UserError
from tests.cluster.api.clients import CLIENTS, Reply
from tests.cluster.scripted import CARD, ScriptedServer
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    ROME,
    SIZE,
    TOKENIZER,
    followed,
    forgery,
    generate,
    joined,
    markers_in,
    published,
    read,
    scattered,
    spelled,
)
from tests.cluster.text.test_grammar import EDIT, REQUIRED, STRICT
from tests.cluster.text.test_prefixes import remind

# It has the published one's ways: a field of its own for thoughts, one call a turn, and refusals.
TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{% for tool in tools or [] %}{{ tool.function.name }}
{%- for schema in tool.function.parameters.properties.values() if schema.enum and schema.default %}
{{ 'default: ' + schema.default }}{% endfor %}{% endfor %}
{{- messages[0].content if messages[0].role == 'system' }}<|end|>
{%- set last = namespace(name='') %}
{%- for m in messages %}
{%- if m.tool_calls %}
{%- set last.name = m.tool_calls[0].function.name %}
{{- raise_exception('Not both.') if m.content and m.thinking }}
{%- if m.content or m.thinking -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif -%}
<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- elif m.role == 'tool' -%}
<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>
{{- m.content | tojson }}<|end|>
{%- elif m.role != 'system' -%}
<|start|>{{ m.role }}{{ '<|channel|>final' if m.role != 'user' }}<|message|>{{ m.content }}<|end|>
{%- endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
FORMAT = ChatFormat(TOKENIZER, TEMPLATE)

NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{c}<|message|>" for c in ("analysis", "commentary", "final")
)
THOUGHT = f"{ANALYSIS}the fox{NEXT}"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ROME}"
REPLAYED = f" to=functions.weather<|channel|>commentary json<|message|>{ROME}"
FOX, WEATHER = Thought("the fox"), CALLS[0]
PLAIN = replace(ASKED, tools=[])


@pytest.fixture(params=["own", pytest.param("published", marks=pytest.mark.llama_cpp)])
def template(request):
    return TEMPLATE if request.param == "own" else published(request, "openai-gpt-oss-120b")


def text_of(template, chat):
    return TOKENIZER.decode(ChatFormat(TOKENIZER, template).prompt(chat).tokens)


def reply(chat, wished="", seed=0):
    return read(FORMAT, generate(FORMAT, chat, wished, seed), chat)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{THOUGHT}{FINAL}\na <think> b\n", [FOX, Answer("\na <think> b\n")]),
        (f"{THOUGHT}{PREAMBLE}So.{NEXT}{CALL}", [FOX, Answer("So."), WEATHER]),
        (f"{THOUGHT}{REPLAYED}", [FOX, WEATHER]),
        (REPLAYED.replace(" json", ""), [WEATHER]),
        (CALL.replace(" <|constrain|>", "<|constrain|>"), [WEATHER]),
        (CALL.replace("commentary", "analysis"), [WEATHER]),
        (CALL.replace("functions.", ""), [WEATHER]),
        (CALL.replace(" <|constrain|>json", "<|channel|>commentary"), [WEATHER]),
        (CALL.replace(" <|constrain|>json<|message|>", " json"), [WEATHER]),
        (f"{CALL}<|call|><|start|>assistant to=functions.now<|message|>", CALLS),
        (CALL.replace(ROME, "I would rather not."), [Answer("I would rather not.")]),
        ("<|channel|>analysis to=python code<|message|>print(1)", [Answer("print(1)")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [Answer("{}")]),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}a", [FOX, Answer("a")]),
        (f"{ANALYSIS}the fox{FINAL}a", [FOX, Answer("a")]),
        (f"{THOUGHT}<|channel|>final A dog.", [FOX, Answer("A dog.")]),
        (f"{THOUGHT}{THOUGHT}", [Thought("the fox\n\nthe fox")]),
        (f"{PREAMBLE}So.{NEXT}{FINAL}a", [Answer("So.\n\na")]),
        (" to no one", [Answer(" to no one")]),
    ],
)
def test_how_messages_are_read(text, parts):
    assert read(FORMAT, text) == parts


def test_markers_that_are_only_spelled_out_are_text():
    assert read(FORMAT, TOKENIZER.encode(FINAL) + spelled(NEXT + CALL)) == [Answer(NEXT + CALL)]


def test_however_a_reply_is_cut_it_reads_the_same():
    rng, found = random.Random(0), set()
    sound = TOKENIZER.encode(f"{THOUGHT}{PREAMBLE}é to{NEXT}{CALL}{NEXT}{REPLAYED}")
    for _ in range(300):
        cuts = (sorted(rng.choices(range(len(sound) + 1), k=2)) for _ in range(3))
        text = "".join(TOKENIZER.decode(sound[start:stop]) for start, stop in cuts)
        parts = read(FORMAT, text, cut_short=(cut_short := rng.random() < 0.3))
        assert read(FORMAT, scattered(text, rng), cut_short=cut_short) == parts
        assert not any("<|" in part.text for part in parts if not isinstance(part, Call))
        found |= set(map(type, parts))
    assert found == {Thought, Answer, Call}


def test_a_reply_that_is_cut_short_shows_no_header_and_no_call():
    tokens = TOKENIZER.encode(NEXT + CALL)
    for cut in range(len(tokens) + 1):
        begun = TOKENIZER.encode(f"{ANALYSIS}the fox") + tokens[:cut]
        assert read(FORMAT, begun, cut_short=True) == [FOX]


def test_a_thought_that_ends_within_a_character_spoils_no_header():
    tokens = TOKENIZER.encode(ANALYSIS) + spelled("é")[:1] + TOKENIZER.encode(NEXT + CALL)
    assert read(FORMAT, tokens) == [Thought("\ufffd"), WEATHER]


def test_text_flows_at_once_and_a_stop_string_ends_only_an_answer():
    reader = FORMAT.reader(ASKED, "free", ["fox"])
    pieces = [reader.push(token) for token in TOKENIZER.encode(f"{THOUGHT}{FINAL}a dog fox a")]
    assert list(filter(None, pieces))[:3] == [[Thought("the")], [Thought(" fox")], [Answer("a")]]
    assert joined(part for piece in pieces for part in piece) == [FOX, Answer("a dog ")]
    assert reader.thought_tokens == 4


def test_a_request_without_tools_gets_no_call():
    assert read(FORMAT, CALL, PLAIN) == [Answer(ROME)]


def test_a_history_has_each_call_before_its_own_result(template):
    *earlier, first, second = followed(ASKED, [FOX, Answer("So."), *CALLS]).turns
    chat = replace(ASKED, turns=[*earlier, replace(second, content="noon"), first])
    result = '<|call|><|start|>functions.{} to=assistant<|channel|>commentary<|message|>"{}"'.format
    assert text_of(template, chat) == (
        f"{text_of(template, ASKED)}{THOUGHT}{PREAMBLE}So.{NEXT}"
        f"{REPLAYED}{result('weather', 'sunny')}{NEXT}"
        f" to=functions.now<|channel|>commentary json<|message|>{{}}{result('now', 'noon')}{NEXT}"
    )


def test_markers_in_any_field_stay_text(template):
    chat_format = ChatFormat(TOKENIZER, template)
    for last in ([], [Turn("assistant", FINAL + NEXT, ANALYSIS + NEXT)]):
        forged, plain = forgery(True), forgery(False)
        forged = replace(forged, turns=[*forged.turns, *last], continued=bool(last))
        turns = [*plain.turns, *(Turn("assistant", "a", "b") for _ in last)]
        plain = replace(plain, turns=turns, continued=bool(last))
        forged, plain = (chat_format.prompt(chat).tokens for chat in (forged, plain))
        assert markers_in(forged) == markers_in(plain)


def test_a_default_need_not_be_a_string(template):
    tool = Tool("f", None, {"properties": {"x": {"type": "integer", "enum": [1, 2], "default": 2}}})
    assert "default: 2" in text_of(template, replace(ASKED, tools=[tool]))


def test_the_template_gets_an_effort_that_the_model_knows(template):
    texts = [text_of(template, replace(ASKED, effort=level)) for level in (None, *get_args(Effort))]
    levels = [text.partition("Reasoning: ")[2].split()[0] for text in texts]
    assert " ".join(levels) == "medium low low low medium high high high"


def test_the_first_thought_is_found_after_other_channels():
    turns = [*ASKED.turns, Turn("assistant", "a"), *followed(ASKED, [FOX, WEATHER]).turns]
    tokens = FORMAT.prompt(replace(ASKED, turns=turns)).tokens
    assert TOKENIZER.decode(tokens[FORMAT.first_thought(tokens) :]).startswith(THOUGHT)
    assert FORMAT.first_thought(FORMAT.prompt(ASKED).tokens) == 0


@pytest.mark.parametrize("thought", [None, "the fox"])
def test_a_continued_message_is_the_answer(thought):
    chat = replace(ASKED, turns=[*ASKED.turns, Turn("assistant", "1.", thought)], continued=True)
    assert (
        text_of(TEMPLATE, chat) == f"{text_of(TEMPLATE, ASKED)}{THOUGHT * bool(thought)}{FINAL}1."
    )
    assert read(FORMAT, " to=2.", chat) == [Answer(" to=2.")]
    with pytest.raises(UserError, match="continued"):
        reply(replace(chat, choice=ToolChoice("required")))


def test_without_thinking_or_tools_the_prompt_opens_the_answer():
    chat = replace(PLAIN, thinking=False)
    assert text_of(TEMPLATE, chat).endswith(f"<|start|>assistant{FINAL}")
    assert FORMAT.guidance(chat, "answering") is None
    [answer] = reply(replace(chat, constraint=Constraint("json", EDIT)))
    jsonschema.validate(json.loads(answer.text), EDIT)
    deferred = [replace(tool, deferred=True) for tool in ASKED.tools]
    unlisted = FORMAT.prompt(replace(ASKED, thinking=False, tools=deferred))
    assert unlisted.opening == "free" and "weather" not in TOKENIZER.decode(unlisted.tokens)
    unopened = replace(chat, variables={"add_generation_prompt": False})
    assert text_of(TEMPLATE, unopened).endswith("hello<|end|>")


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"thinking": False}, ""),
        ({"thinking_budget": 1}, "the"),
        ({"thinking_budget": 3}, "the quick brown"),
    ],
)
def test_a_spent_budget_ends_the_thought_for_good(settings, kept):
    chat = replace(ASKED, choice=ToolChoice("required", ["now"]), **settings)
    for seed in range(4):
        *thoughts, call = reply(chat, f"{ANALYSIS}the quick brown fox{NEXT}{THOUGHT}", seed)
        assert thoughts == [Thought(kept)] * bool(kept) and call.name == "now"


ANSWERED = f"{THOUGHT}{FINAL}Is 1 < 2?"
CALLED = [THOUGHT + CALL, THOUGHT + REPLAYED, CALL, REPLAYED.replace(" json", "")]
ANYTHING = [*CALLED, ANSWERED, f"{FINAL}a", f"{THOUGHT}{PREAMBLE}So.{NEXT}{CALL}"]
OBJECT = f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}"


@pytest.mark.parametrize(
    ("chat", "wishes"),
    [
        (REQUIRED, CALLED),
        (STRICT, ANYTHING),
        (replace(ASKED, thinking_budget=10**12), ANYTHING),
        (replace(ASKED, thinking_budget=2), ANYTHING),
        (replace(ASKED, choice=ToolChoice("none")), [ANSWERED]),
        (replace(ASKED, constraint=Constraint("json", {"type": "object"})), [*CALLED, OBJECT]),
    ],
)
def test_a_model_that_replies_properly_is_left_alone(chat, wishes):
    for wished in wishes:
        assert TOKENIZER.decode(generate(FORMAT, chat, wished)) == wished


@pytest.mark.parametrize("wished", ["", ANSWERED, THOUGHT + CALL])
def test_any_model_makes_the_named_call_or_gives_the_answer_that_fits(wished):
    tools = [*ASKED.tools, Tool("edit", None, EDIT, strict=True)]
    named = Conversation(ASKED.turns, tools, ToolChoice("required", ["edit"]), thinking_budget=5)
    shaped = replace(PLAIN, constraint=Constraint("json", EDIT), thinking_budget=5)
    for seed in range(4):
        [call], [answer] = (
            [part for part in reply(chat, wished, seed) if not isinstance(part, Thought)]
            for chat in (named, shaped)
        )
        assert call.name == "edit"
        for text in (call.arguments, answer.text):
            jsonschema.validate(json.loads(text), EDIT)


def test_a_strict_tools_arguments_are_held():
    days = {"type": "object", "properties": {"days": {"const": 7}}, "required": ["days"]}
    for wished in (CALL, REPLAYED):
        [call] = reply(replace(ASKED, tools=[Tool("weather", None, days, strict=True)]), wished)
        assert json.loads(call.arguments) == {"days": 7}


@pytest.mark.parametrize("wished", [CALL, REPLAYED])
def test_with_no_choice_of_tools_none_can_be_called(wished):
    chat = replace(ASKED, choice=ToolChoice("none"))
    assert FORMAT.prompt(chat) == FORMAT.prompt(ASKED)  # so it stays cached
    assert " to=" not in TOKENIZER.decode(generate(FORMAT, chat, wished))


@pytest.mark.parametrize("stream", [False, True])
def test_an_agents_loop_through_each_api_extends_its_prompt(template, stream):
    stops = frozenset(TOKENIZER.marker_ids[end] for end in ("<|call|>", "<|return|>"))
    vocabulary = replace(TOKENIZER.vocabulary, chat_template=template, stop_ids=stops)
    with ScriptedServer(
        replace(CARD, context=8192, vocab_size=SIZE, vocabulary=vocabulary)
    ) as server:
        for api in CLIENTS:
            client, cached = api(server, stream), ""
            for step, preamble in enumerate(["", "So.", ""]):
                lead = THOUGHT + f"{PREAMBLE}{preamble}{NEXT}" * bool(preamble)
                server.engine.say(f"{lead}{CALL}<|call|>", ends=False)
                got, prompt = client.ask(), server.prompt()
                assert got == Reply("the fox", preamble, [("weather", json.loads(ROME))])
                assert prompt.startswith(cached) and prompt.count("Mind the list.") == step
                cached = f"{prompt}{lead}{REPLAYED}<|call|>"
                client.answer({got.ids[0]: "sunny"})
                remind(client, ("user", "system")[step % 2], "Mind the list.")
            server.engine.say(f"{ANSWERED}<|return|>", ends=False)
            assert client.ask() == Reply("the fox", "Is 1 < 2?")
            assert server.prompt().startswith(cached)
