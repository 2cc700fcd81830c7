"""Histories as clients trim and reorder them."""

import asyncio
import random
import re
import threading
from dataclasses import replace

import pytest

from moeray.cluster import offload
from moeray.cluster.text import Call, ChatFormat, ChatTemplate, Conversation, Turn
from moeray.cluster.text.rendering import deepseek_v4_template
from moeray.cluster.text.rendering.pairing import NO_RESULT, STRAY_RESULT, paired
from moeray.cluster.text.tokenizer import FarTooLong
from tests.cluster.text.dialects import TEMPLATES, TOKENIZER, TOOLS, published, template_in

USER = Turn("user", "hello")


def calls(ids):
    return Turn("assistant", calls=[Call(id.lower(), "{}", id) for id in ids])


def result(id, content=None, **fields):
    return Turn("tool", content or id.lower(), **{"call_id": id} | fields)


def outline(turns):
    """Such as `[AB] A=a B=-`: calls, results, and any other turn's text."""

    def shown(turn):
        text = turn.content.replace(NO_RESULT, "-").replace(f"{STRAY_RESULT}\n", "?")
        if turn.role == "tool":
            return f"{turn.call_id}={text}"
        return f"{text}[{''.join(call.id for call in turn.calls)}]" if turn.calls else text

    return " ".join(map(shown, turns))


A, B, C, DONE = result("A"), result("B"), result("C"), Turn("assistant", "done")
UNNAMED = Turn("assistant", calls=[Call("f", "{}"), Call("f", "{}")])
ALIKE = Turn("assistant", calls=[Call("f", "{}", "A"), Call("g", "{}", "A")])


@pytest.mark.parametrize(
    ("turns", "wanted"),
    [
        ([calls("A"), calls("B"), A, B], "[AB] A=a B=b"),
        ([calls("A"), calls("B"), B, A], "[AB] A=a B=b"),
        ([calls("A"), USER, calls("B"), B, A], "[A] A=a hello [B] B=b"),
        ([calls("AB"), B, USER, A], "[AB] A=a B=b hello"),
        ([calls("AB"), B], "[AB] A=- B=b"),
        ([calls("A"), USER], "[A] A=- hello"),
        ([calls("AB"), A, calls("C"), C, B], "[AB] A=a B=b [C] C=c"),
        ([calls("AB"), A, DONE, B], "[AB] A=a B=- done ?b"),
        ([A, USER], "?a hello"),
        ([calls("AB"), A, C], "[AB] A=a B=- ?c"),
        ([USER, A, calls("A")], "hello [A] A=a"),
        ([calls("AB"), A, A, B], "[AB] A=a B=b"),
        ([calls("A"), A, result("A", "more")], "[A] A=a\n\nmore"),
        ([calls("A"), A, calls("B"), result("A", "more")], "[A] A=a [B] B=- ?more"),
        ([calls("A"), calls("A"), A], "[A] A=a"),
        ([calls("A"), calls("B"), B, calls("A"), A], "[AB] A=- B=b [A] A=a"),
        ([calls("AB"), result("", "b"), A], "[AB] A=a B=b"),
        ([calls("AB"), result("", "2", name="b"), result("", "1", name="a")], "[AB] A=1 B=2"),
        ([calls("AB"), result("X"), result("Y")], "[AB] A=x B=y"),
        ([UNNAMED, A, B, C], "[] =a =b ?c"),
        ([ALIKE, A, result("A", "b")], "[AA] A=a A=b"),
        ([calls("AB"), A, Turn("assistant"), B, DONE], "[AB] A=a B=b done"),
    ],
)
def test_each_call_is_followed_by_its_own_result(turns, wanted):
    assert outline(paired(turns)) == wanted


def mangled(rng):
    turns = [Turn("system", "@system;"), Turn("user", "@question;")]
    for step in range(3):
        ids = [f"id{step}{n}" for n in range(rng.randrange(1, 4))]
        turns.append(Turn("assistant", "", "hm", [Call(f"f_{id}", "{}", id) for id in ids]))
        turns += [Turn("tool", f"@{id};", call_id=id) for id in ids]
        turns += [Turn(role, f"@{role}{step};") for role in ("assistant", "user", "system")]
    turns = [turn for turn in turns if rng.random() < 0.7]
    for _ in range(rng.randrange(3)):
        turns.insert(rng.randrange(len(turns)), rng.choice(turns))
        turns.insert(rng.randrange(len(turns)), turns.pop(rng.randrange(len(turns))))
    start = rng.choice([0, rng.randrange(len(turns))])
    return turns[start : start + rng.randrange(1, 20)]


# How a reply is opened where that is not the same after a result as after a user's turn.
OPENERS = {
    "deepseek-v3": r"(<｜Assistant｜><think>\n|<｜tool▁outputs▁end｜>)",
    "deepseek-v3.1": r"(<｜Assistant｜><think>|<｜tool▁output▁end｜>)",
    "deepseek-v3.2": r"(<｜Assistant｜>|</function_results>\n\n)<think>",
}
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}<|turn|>{{ m.content }}{% endfor %}>"
)
OWN = {"built-in": None, "forgetful": template_in("qwen3", True), "alternating": ALTERNATING}
OWN |= deepseek_v4_template.TEMPLATES


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [*OWN, *TEMPLATES, "openai-gpt-oss-120b"])
def test_any_history_opens_a_reply_and_loses_no_text(request, name):
    chat_format = ChatFormat(TOKENIZER, OWN[name] if name in OWN else published(request, name))

    def text_of(turns):
        chat = Conversation(turns, TOOLS, thinking=True, variables={"enable_thinking": True})
        return TOKENIZER.decode(chat_format.prompt(chat).tokens)

    opener = OPENERS.get(chat_format.dialect.name) or re.escape(
        text_of([USER]).split("hello")[-1][-20:]
    )
    rng = random.Random(0)
    for _ in range(100):
        text = text_of(turns := mangled(rng))
        assert re.search(rf"{opener}\Z", text), turns
        if chat_format.dialect.name == "harmony":  # it drops a preamble once an answer follows
            turns = [turn for turn in turns if turn.role != "assistant"]
        assert all(turn.content in text for turn in turns), turns


def test_text_after_results_is_a_turn_of_its_own_wherever_that_costs_no_thought():
    turns = [USER, replace(calls("A"), thought="hm"), A, Turn("user", "Stop.")]
    for forgets in (False, True):
        chat_format = ChatFormat(TOKENIZER, template_in("qwen3", forgets))
        text = TOKENIZER.decode(chat_format.prompt(Conversation(turns)).tokens)
        assert "<think>hm" in text and "Stop." in text
        assert ("<|turn|>user\nStop." in text) != forgets


def loop(length):
    return Conversation(
        [USER, *(t for n in range(length) for t in (calls([f"I{n}"]), result(f"I{n}")))]
    )


def test_a_long_history_is_refused_unrendered_only_if_it_cannot_fit(monkeypatch):
    chat_format, chat = ChatFormat(TOKENIZER), loop(300)
    size = len(chat_format.prompt(chat).tokens)
    assert len(chat_format.prompt(chat, longest=size).tokens) == size
    rendered, real = [], ChatTemplate.quoted
    monkeypatch.setattr(ChatTemplate, "quoted", lambda *a, **k: rendered.append(a) or real(*a, **k))
    with pytest.raises(FarTooLong):
        chat_format.prompt(chat, longest=size // 2)
    assert not rendered


def test_a_template_stops_when_its_client_has_left():
    began, ended = threading.Event(), threading.Event()
    endless = "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}"

    def render():
        began.set()
        try:
            ChatTemplate(TOKENIZER, endless).render([], many=range(1 << 40))
        finally:
            ended.set()

    async def leave():
        task = asyncio.ensure_future(offload.offload(render))
        await asyncio.to_thread(began.wait)
        task.cancel()

    asyncio.run(leave())
    assert ended.wait(60)
