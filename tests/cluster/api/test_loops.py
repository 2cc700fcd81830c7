"""An agent's turn keeps its prefix, in every API and dialect, and a loss is reported."""

import logging
from dataclasses import replace

import pytest

from moeray.cluster.text.rendering.call_writer import write_calls
from tests.cluster.api.clients import CLIENTS, Chat, Messages
from tests.cluster.scripted import CARD, ScriptedServer, eventually
from tests.cluster.text.dialects import CALLS, NAMES, SIZE, TOKENIZER, format_of, template_in

REMINDER = "<system-reminder>Be quick.</system-reminder>"


@pytest.mark.parametrize("name", NAMES)
def test_each_request_of_a_tool_loop_extends_the_one_before(name):
    template = template_in(name, forgets=True)
    card = replace(CARD, context=32768, vocab_size=SIZE, vocabulary=TOKENIZER.vocabulary)
    with ScriptedServer(replace(card, chat_template=template)) as server:
        for api in CLIENTS:
            client, before = api(server, stream=True), ""
            for turn in range(6):
                calls = write_calls(format_of(name).dialect, CALLS[:1] * 2, 2 * turn)
                server.engine.say(said := f"thought {turn}</think>{calls}")
                ids = client.ask(limit=2000, extra_body={"enable_thinking": True}).ids
                prompt = server.prompt()
                assert len(ids) == 2 and prompt.startswith(before)
                before = prompt + said
                client.answer(dict.fromkeys(reversed(ids), "sunny"))
                if api is Messages:
                    client.history[-1]["content"].append({"type": "text", "text": REMINDER})
                else:
                    client.history.append({"role": "user", "content": REMINDER})


def test_what_a_changed_history_loses_is_logged_and_counted(thinker, caplog):
    def lost():
        line = eventually(lambda: caplog.messages and caplog.messages[-1])
        caplog.clear()
        return int(line.partition(" lost=")[2].partition(" ")[0] or 0)

    def counted():
        lines = thinker.http.get("/metrics").text.splitlines()
        return next(
            float(x.split()[-1]) for x in lines if x.startswith("moeray_prefix_lost_tokens_t")
        )

    caplog.set_level(logging.INFO, "moeray.requests")
    client, earlier = Chat(thinker, tools=False, question="a loss"), counted()
    client.ask(messages=[{"role": "system", "content": " dog" * 70}, *client.history])  # a title
    assert lost() == 0
    client.history[1:] = [{"role": role, "content": " fox" * 300} for role in ("assistant", "user")]
    client.ask()
    assert lost() == 0
    client.history.append({"role": "user", "content": "more"})
    client.ask()
    assert lost() == 0
    client.history[2]["content"] = " dog" * 300
    client.ask()
    assert 256 <= (tokens := lost()) <= 384 and counted() - earlier == tokens
