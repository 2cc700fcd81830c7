"""An agent's tool loop, through each API's own client, keeps its cached prefix."""

from dataclasses import replace

import pytest

from moeray.cluster.text import Call
from moeray.cluster.text.dialects import DIALECTS
from moeray.cluster.text.rendering import deepseek_v4_template
from moeray.cluster.text.rendering.call_writer import write_calls
from tests.cluster.api.clients import CLIENTS, Chat, Messages, Responses
from tests.cluster.scripted import CARD, ScriptedServer
from tests.cluster.text.dialects import (
    NAMES,
    R1,
    SIZE,
    TEMPLATES,
    TOKENIZER,
    published,
    template_in,
)

THINKING = {
    Chat: {"reasoning_effort": "high"},
    Responses: {"reasoning": {"effort": "high"}},
    Messages: {"thinking": {"type": "adaptive"}},
}


def remind(client, role, text):
    """As Claude Code does, or as a proxy translates that."""
    if isinstance(client, Messages) and role == "user":
        client.history[-1]["content"].append({"type": "text", "text": text})
    else:
        client.history.append({"role": role, "content": text})


def ask(client, step, thinks):
    system = f"x-anthropic-billing-header: cch={step};\nBe brief."
    fields = THINKING[type(client)] if thinks else {}
    if isinstance(client, Chat):
        return client.ask(
            messages=[{"role": "system", "content": system}, *client.history], **fields
        )
    return client.ask(
        **{"system" if isinstance(client, Messages) else "instructions": system}, **fields
    )


def run_loops(template, dialect, lead, replies_too=True):
    dialect = next(row for row in DIALECTS if row.name == dialect)
    vocabulary = replace(TOKENIZER.vocabulary, chat_template=template)
    card = replace(CARD, context=32768, vocab_size=SIZE, vocabulary=vocabulary)
    with ScriptedServer(card) as server:
        for api in CLIENTS:
            client, cached, made = api(server, stream=api is Messages), "", 0
            for step in range(6):
                cities = [f"Rome {step}", "Oslo"][: 1 + step % 2]
                calls = [Call("weather", f'{{"city": "{city}"}}') for city in cities]
                written = lead.replace("hm", f"hm {step}") + write_calls(dialect, calls, made)
                server.engine.say(written)
                reply, prompt = ask(client, step, "</think>" in lead), server.prompt()
                assert reply.calls == [("weather", {"city": city}) for city in cities]
                assert prompt[: len(cached)] == cached, (api, step)
                assert prompt.count("Mind the list.") == step - step // 3
                cached = prompt + written if replies_too else prompt.partition("<think>")[0]
                made += len(calls)
                client.answer({id: f"sunny {step}" for id in reversed(reply.ids)})
                if step % 3 < 2:
                    remind(client, ("user", "system")[step % 3], "Mind the list.")


@pytest.mark.parametrize("name", NAMES)
def test_in_each_dialect_a_request_extends_the_last_one_and_its_reply(name):
    run_loops(template_in(name, forgets=True), name, "hm</think>So.")


def test_with_the_built_in_template():
    run_loops(None, *TEMPLATES["deepseek-ai-DeepSeek-V3.2"])


@pytest.mark.parametrize("name", ["deepseek-v4", "deepseek-v4.1"])
def test_with_a_later_built_in_template(name):
    run_loops(deepseek_v4_template.TEMPLATES[name], name, "hm</think>So.\n\n")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", TEMPLATES)
def test_with_a_published_template(request, name):
    run_loops(published(request, name), *TEMPLATES[name], replies_too=name != R1)
