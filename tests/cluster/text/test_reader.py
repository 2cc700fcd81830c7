import json
import random
from dataclasses import replace
from string import Template

import pytest

from moeray.cluster.text import Answer, Call, Thought, Tool, ToolChoice, Turn
from moeray.cluster.text.reading import parser
from moeray.cluster.text.reading.call_reader import CallReader
from moeray.cluster.text.reading.parser import ReplyParser
from moeray.cluster.text.rendering.call_writer import write_calls
from tests.cluster.text.dialects import (
    ASKED,
    CALLS,
    NAMES,
    REPLIES,
    TOKENIZER,
    format_of,
    joined,
    read,
    scattered,
    spelled,
)
from tests.support.text import awkward_texts

THINKING = replace(ASKED, thinking=True)
every_dialect = pytest.mark.parametrize("name", NAMES)


def calling(name, **arguments):
    call = Call("weather", json.dumps(arguments, ensure_ascii=False))
    return write_calls(format_of(name).dialect, [call]), call


@every_dialect
def test_a_thought_an_answer_and_parallel_calls(name):
    assert format_of(name).dialect.name == name
    reply = f"\nwhich fox?\n</think>\n\nLet me see.\n\n{REPLIES[name]}"
    wanted = [Thought("which fox?"), Answer("Let me see."), *CALLS]
    assert read(format_of(name), reply, THINKING) == wanted  # the template opened the thought
    assert read(format_of(name), f"\n<think>{reply}") == wanted
    assert read(format_of(name), REPLIES[name]) == CALLS


@every_dialect
def test_however_a_reply_is_cut_it_reads_as_it_does_whole(name):
    """Replies are spliced at random, so most are garbled in some way."""
    rng, chat_format = random.Random(name), format_of(name)
    calls = CallReader(chat_format.dialect, TOKENIZER)
    sound = TOKENIZER.encode(REPLIES[name])
    texts = [*awkward_texts(20), "<think>", "</think>", "\n\n", "\\", '"', "]", "<", "</"]
    texts += ["\n```\n", "```json\n", "`"] * 3
    found = 0
    for _ in range(150):
        tokens = []
        for _ in range(rng.randrange(1, 6)):
            start, stop = sorted(rng.choices(range(len(sound) + 1), k=2))
            tokens += rng.choice([sound, sound[start:stop], sound[:stop], []])
            tokens += TOKENIZER.encode(rng.choice(texts))
        chat, cut_short = rng.choice([ASKED, THINKING]), rng.random() < 0.3
        text = "".join(
            calls.stand_ins.get(p) or TOKENIZER.decode([p]) if isinstance(p, int) else p
            for p in TOKENIZER.split(TOKENIZER.decode(tokens))
        )
        at_once = ReplyParser(chat is THINKING, calls, chat.tools, trims=True)
        whole = joined(at_once.push(text) + at_once.finish(cut_short))
        for pieces in (tokens, scattered(TOKENIZER.decode(tokens), rng)):
            assert read(chat_format, pieces, chat, cut_short=cut_short) == whole
        found += sum(isinstance(part, Call) for part in whole)
    assert found > 50


@every_dialect
def test_strings_come_back_byte_for_byte(name):
    dialect = format_of(name).dialect
    values = ["20_24", "007", "true", "null", "", " ", '"quoted"', "[1]", "\\", '{"a": 1}']
    values += ["\n    if x:\n\t\treturn ']'\n\n", "a </think> b", f"ends at {dialect.end} here"]
    values += ["</arg_value> </parameter> then", "```\n```json", *awkward_texts(20)]
    for value in values:
        reply, call = calling(name, city=value, days=3)
        assert read(format_of(name), reply) == [call]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "20_24", "20_24"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"anyOf": [{"$ref": "#/$defs/word"}]}, "5", "5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        (True, "5", 5),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    root = {"properties": {"x": schema}, "$defs": {"word": {"type": "string"}}}
    chat = replace(ASKED, tools=[Tool("f", None, root)])
    reply = f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert read(format_of("glm-4.7"), reply, chat) == [Call("f", json.dumps({"x": value}))]


@every_dialect
def test_a_call_that_is_cut_short_is_never_given_out(name):
    tokens = TOKENIZER.encode(calling(name, city="Rome")[0])
    for cut in range(len(tokens)):
        if "Rome" not in TOKENIZER.decode(tokens[: max(0, cut - 1)]):
            parts = read(format_of(name), tokens[:cut], cut_short=True)
            assert all(isinstance(part, Answer) and "weather" not in part.text for part in parts)


def test_prose_in_place_of_arguments_is_no_call_and_spoils_no_other():
    reply = REPLIES["kimi-k2"].replace(CALLS[0].arguments, "I would rather not.")
    prose, call = read(format_of("kimi-k2"), reply)
    assert prose.text.endswith("I would rather not.") and "<|" not in prose.text
    assert call == CALLS[1]


@pytest.mark.parametrize("name", ["kimi-k2", "deepseek-v3", "deepseek-v3.1"])
def test_control_tokens_that_are_only_spelled_out_make_no_call(name):
    assert read(format_of(name), spelled(REPLIES[name])) == [Answer(REPLIES[name])]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7", "granite-3.1"])
def test_a_marker_that_is_only_mentioned_is_text(name):
    text = "Write `<tool_call>`, then <think> and </think>."
    assert read(format_of(name), f"{text}\n{REPLIES[name]}") == [Answer(text), *CALLS]


@every_dialect
def test_calls_count_though_the_thought_was_never_closed(name):
    thought, *calls = read(format_of(name), f"so then\n{REPLIES[name]}", THINKING)
    assert thought.text.startswith("so then") and calls == CALLS


def test_a_call_that_is_only_drafted_in_a_thought_does_not_count():
    parts = read(format_of("qwen3"), f"{REPLIES['qwen3']}</think>No.", THINKING)
    assert parts == [Thought(REPLIES["qwen3"]), Answer("No.")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7"])
@pytest.mark.parametrize("close", ["", "</think>", "\n</think>\n\n "])
def test_with_no_answer_only_the_calls_that_end_a_thought_count(name, close):
    draft = f"I could do {calling(name, city='Oslo')[0]} but must not."
    assert read(format_of(name), draft + close, THINKING) == [Thought(draft)]
    thought = draft + REPLIES[name]
    assert read(format_of(name), thought + close, THINKING) == [Thought(thought), *CALLS]


@pytest.mark.parametrize("name", ["glm-4.5", "glm-4.7", "qwen3.5", "deepseek-v3.2", "minimax-m2"])
def test_a_missing_closing_tag_never_makes_a_wrong_call(name):
    closing = format_of(name).dialect.parameter.partition("$value")[2].strip()
    oslo, call = calling(name, city="Oslo")
    rome, both = calling(name, city="Rome")[0], calling(name, city="Rome", days=2)[0]
    for garbled in (
        rome.replace(closing, ""),
        rome.replace(closing, f"{closing}."),
        both.replace(closing, "", 1),
    ):
        text, *calls = read(format_of(name), garbled + oslo)
        assert "Rome" in text.text and calls == [call]
    unended = rome.replace(format_of(name).dialect.end, "")
    kinds = [Answer] if "glm" in name else [Call, Call]  # the others have a second tag to end it
    assert [type(part) for part in read(format_of(name), unended + oslo)] == kinds


@pytest.mark.parametrize("name", ["glm-4.7", "qwen3.5", "deepseek-v3.2", "minimax-m2"])
def test_a_value_may_quote_the_format_and_a_made_up_key_stays_apart(name):
    pair = Template(format_of(name).dialect.parameter)
    pairs = "".join(pair.substitute(key=key, value="1", string="false") for key in "ab")
    for arguments in ({"city": f'x = "{pairs}"', "days": 2}, {"city": "Rome", "units": "C"}):
        reply, call = calling(name, **arguments)
        assert read(format_of(name), reply) == [call]


def test_qwen_writes_null_as_python_does():
    chat = replace(ASKED, tools=[Tool("f", None, {"properties": {"x": {"enum": ["a", None]}}})])
    reply = "<tool_call><function=f><parameter=x>None</parameter></function></tool_call>"
    assert read(format_of("qwen3.5"), reply, chat) == [Call("f", '{"x": null}')]


@every_dialect
def test_a_sound_call_survives_a_garbled_one_before_it(name):
    rng, dialect = random.Random(name), format_of(name).dialect
    rome, (oslo, call) = calling(name, city="Rome", days=2)[0], calling(name, city="Oslo")
    first, last = rome.index("weather"), rome.rindex(dialect.end)
    for _ in range(150):
        start, stop = sorted(rng.choices(range(first, last + 1), k=2))
        garbled = rome[:start] + rng.choice(["", '"', "\\", "{", ".", "<"]) + rome[stop:]
        assert read(format_of(name), f"{garbled}\n{oslo}")[-1] == call, garbled


def test_reading_again_after_garbled_calls_is_bounded(monkeypatch):
    lengths, real = [], CallReader.read
    monkeypatch.setattr(CallReader, "read", lambda *a: lengths.append(len(a[1])) or real(*a))
    reply = "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</tool_call>" * 200
    assert read(format_of("glm-4.7"), reply) == [Answer(reply)]
    assert sum(lengths) < 20 * len(reply)


@pytest.mark.parametrize("name", ["glm-4.5", "glm-4.7", "qwen3", "qwen3.5", "granite-3.1"])
def test_prose_about_markers_never_yields_a_call_nor_loses_one(name):
    rng = random.Random(name)
    words = ["<tool_call> tags.", "`<tool_call>name</tool_call>`", "<tool_call>\nthe", "`", "fox"]
    words += ["</tool_call>", "<tool_call> now and", "<tool_call>, weather"]
    for _ in range(100):
        prose = " ".join(["So", *rng.choices(words, k=rng.randrange(1, 6))])
        assert read(format_of(name), prose) == [Answer(prose)]
        assert read(format_of(name), f"{prose}\n{REPLIES[name]}") == [Answer(prose), *CALLS]


def test_a_mention_does_not_hold_up_the_stream():
    reader, text = format_of("glm-4.7").reader(ASKED, "free", ()), "The <tool_call> tag opens"
    assert joined(p for token in TOKENIZER.encode(text) for p in reader.push(token)) == [
        Answer(text)
    ]


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("granite-3.1", '<tool_call>[{"name": "now", "parameters": {"a": 1}}]', '{"a": 1}'),
        (
            "granite-3.1",
            '<tool_call>{"name": "now", "arguments": {"a": []}}</tool_call>',
            '{"a": []}',
        ),
        ("granite-3.1", '<tool_call>[{"name": "now", "description": "", "parameters": {}}]', None),
        ("qwen3", '<tool_call>{"name": "now", "arguments": null}</tool_call>', "{}"),
        ("qwen3", '<tool_call>{"name": "now",\n"arguments": {"a": "\n\t"}}', r'{"a": "\n\t"}'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": "\\\n"}}</tool_call>', None),
        ("deepseek-v3.1", '<｜tool▁call▁begin｜>now<｜tool▁sep｜>{"a":"\n"}', r'{"a":"\n"}'),
    ],
)
def test_near_misses_are_calls_where_their_meaning_is_plain(name, reply, arguments):
    assert read(format_of(name), reply) == [Call("now", arguments) if arguments else Answer(reply)]


def test_stop_strings_end_only_an_answer():
    reply = f"Rome?</think>{REPLIES['qwen3']}To Rome and back"
    parts = read(format_of("qwen3"), reply, THINKING, stop=["Rome"])
    assert parts == [Thought("Rome?"), *CALLS, Answer("To ")]


@every_dialect
def test_without_parallel_calls_the_first_ends_the_reply(name):
    chat = replace(ASKED, choice=ToolChoice(parallel=False))
    assert read(format_of(name), REPLIES[name], chat) == CALLS[:1]


def test_text_flows_at_once_and_thought_tokens_are_counted():
    reader = format_of("qwen3").reader(ASKED, "free", ())
    pieces = [reader.push(token) for token in TOKENIZER.encode("<think>the fox</think>a dog")]
    assert pieces == [[], [Thought("the")], [Thought(" fox")], [], [Answer("a")], [Answer(" dog")]]
    assert reader.thought_tokens == 4


def test_a_continued_answer_keeps_its_line_breaks():
    chat = replace(THINKING, turns=[*ASKED.turns, Turn("assistant", "1.")], continued=True)
    prompt = format_of("qwen3").prompt(chat)
    assert TOKENIZER.decode(prompt.tokens).endswith("assistant\n<think></think>1.")
    assert read(format_of("qwen3"), "\n2.", chat) == [Answer("\n2.")]


@every_dialect
def test_a_whole_file_in_a_call_is_gone_through_once(name, monkeypatch):
    lengths = []

    def counting(function, length):
        return lambda *args: lengths.append(length(*args)) or function(*args)

    monkeypatch.setattr(CallReader, "read", counting(CallReader.read, lambda _, t, __: len(t)))
    monkeypatch.setattr(parser, "find_first", counting(parser.find_first, lambda t, _: len(t)))
    line = f'x[0] = [{{"a": "{format_of(name).dialect.end}"}}]\n'
    reply, call = calling(name, city=line * 200)
    assert read(format_of(name), reply) == [call]
    assert sum(lengths) < 10 * len(reply)
