"""Whatever a history holds gets a 200, and the model reads all the text in it."""

import base64
import json

import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolResultBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from moeray.cluster.api.http import bodies
from tests.cluster.api.cards import qwen_call
from tests.cluster.api.clients import Chat, Messages, Responses
from tests.cluster.api.sdk import MARK, hints, members, sample
from tests.cluster.api.test_bad_requests import CHAT, IMAGE, MESSAGES, RESPONSES, refusal

HI = {"role": "user", "content": "hello"}
NOTE = "[Left out: this model cannot read images.]"
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2000}}
# What has no text, or only such as its own servers can read.
TEXTLESS = {
    *("image", "document", "redacted_thinking", "container_upload", "fallback"),
    *("mcp_tool_listing", "computer_call", "computer_call_output", "clock_call", "compaction"),
    *("compaction_trigger", "configuration_update", "image_generation_call"),
    *("video_metadata_call_output", "video_read_call_output"),
    *("tool_search_call", "server_tool_use"),  # the sample's arguments are empty
}


def prompt_for(server, path, history, **fields):
    response = server.http.post(
        path, json={"input" if path == RESPONSES else "messages": history} | fields
    )
    assert response.status_code == 200, response.text
    return server.prompt()


def name(kind):
    return kind.__name__


@pytest.mark.parametrize("kind", members(ResponseInputItemParam), ids=name)
def test_every_item_of_responses(thinker, kind):
    if (item := sample(kind))["type"] == "item_reference":
        assert "Nothing is stored" in refusal(thinker.http.post(RESPONSES, json={"input": [item]}))
    else:
        prompt = prompt_for(thinker, RESPONSES, [HI, item, HI])
        assert MARK in prompt or item["type"] in TEXTLESS


@pytest.mark.parametrize("kind", members(ChatCompletionMessageParam), ids=name)
def test_every_message_of_a_chat(thinker, kind):
    assert MARK in prompt_for(thinker, CHAT, [HI, sample(kind), HI])


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("kind", members(BetaContentBlockParam), ids=name)
def test_every_block_of_messages(thinker, kind, role):
    block = sample(kind)
    prompt = prompt_for(thinker, MESSAGES, [HI, {"role": role, "content": [block]}, HI])
    is_error = "error_code" in str(block)  # the first of a hosted tool's kinds of result
    assert MARK in prompt or block["type"] in TEXTLESS or is_error


@pytest.mark.parametrize("kind", members(hints(BetaToolResultBlockParam)["content"]), ids=name)
def test_every_block_in_a_result(thinker, kind):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block := sample(kind)]}
    prompt = prompt_for(thinker, MESSAGES, [{"role": "user", "content": [result]}])
    assert ("[Left out" if block["type"] in TEXTLESS else MARK) in prompt


def test_an_image_in_a_result_is_a_note(thinker, api):
    image = {CHAT: IMAGE_URL, MESSAGES: IMAGE}.get(api.path, {"type": "input_image"})
    thinker.engine.say('a</think><tool_call>{"name": "weather"}</tool_call>')
    [id] = (client := api(thinker)).ask().ids
    client.answer({id: [{"type": "text", "text": "the fox"}, image]})
    client.ask()
    assert f"<|turn|>tool\nthe fox\n{NOTE}" in [thinker.prompt(), thinker.prompt()][1]


@pytest.mark.parametrize("api", [Chat, Responses])
def test_so_is_one_that_a_user_message_brings_right_after_a_result(thinker, api):
    (client := api(thinker)).answer({"a": "see below"})
    client.history.append({"role": "user", "content": [IMAGE_URL]})
    assert NOTE in prompt_for(thinker, api.path, client.history)


def test_anthropics_blocks_and_tools_in_a_chat(thinker):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Rome"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "sunny"}
    history = [HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [Messages.tool, Chat.tool | {"function": {"name": "f"}}]
    tools += [{"type": kind, "name": kind[:4]} for kind in ("bash_20250124", "web_search_20250305")]
    in_chat, own = (prompt_for(thinker, path, history, tools=tools) for path in (CHAT, MESSAGES))
    assert in_chat == own and "Rome" in own and '"f"' in own and "restart" in own


@pytest.mark.parametrize(
    ("path", "item"),
    [
        (RESPONSES, {"role": "assistant", "content": None}),
        (CHAT, {"role": "assistant", "tool_calls": [{"function": {"name": None}}]}),
        (CHAT, {"role": "tool", "content": [{"type": "text"}]}),
        (MESSAGES, {"role": "assistant", "content": [{"type": "tool_use", "input": []}]}),
    ],
)
def test_what_a_client_has_left_empty_does_not_end_its_session(thinker, path, item):
    assert prompt_for(thinker, path, [HI, item, HI]).count("hello") == 2


def test_a_hosted_call_is_a_call_and_its_result(thinker):
    item = {"type": "mcp_call", "id": "a", "name": "f", "arguments": "{}", "output": "the fox"}
    said = f"{qwen_call('f', '{}')}<|eos|><|turn|>tool\nthe fox<|eos|>"
    assert said in prompt_for(thinker, RESPONSES, [HI, item])


def test_an_image_that_was_refused_is_a_note_from_the_next_question_on(thinker):
    asked = {"role": "user", "content": [IMAGE_URL]}
    refusal(thinker.http.post(CHAT, json={"messages": [asked, {"role": "system", "content": ""}]}))
    assert NOTE in prompt_for(thinker, CHAT, [asked, HI])


def test_pictures_count_apart_from_text_and_have_a_limit_too(thinker, monkeypatch):
    def history(pictures, text=""):
        image = IMAGE | {"source": {"type": "base64", "data": "A" * (1 << 20)}}
        return [{"role": "user", "content": [image] * pictures}, HI | {"padding": text}]

    assert prompt_for(thinker, MESSAGES, history(5)).count(NOTE) == 5
    too_much_text = thinker.http.post(MESSAGES, json={"messages": history(5, "a " * (1 << 20))})
    monkeypatch.setattr(bodies, "MEDIA_BYTES", 2 << 20)
    for response in too_much_text, thinker.http.post(MESSAGES, json={"messages": history(5)}):
        assert "prompt is too long" in refusal(response)


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "the föx"}}),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": "the föx"}}),
        (RESPONSES, {"type": "input_file", "file_data": "data:text/plain;base64,%s"}),
        (CHAT, {"type": "file", "file": {"file_data": "data:text/csv;charset=utf-8;base64,%s"}}),
        (CHAT, "the föx"),
    ],
)
def test_a_file_of_text_is_read_in_the_newest_question(thinker, path, part):
    data = base64.b64encode("the föx".encode("utf-8-sig")).decode()
    message = {"role": "user", "content": [json.loads(json.dumps(part).replace("%s", data))]}
    assert "user\nthe föx<|eos|>" in prompt_for(thinker, path, [message])


@pytest.mark.parametrize(
    "result",
    [
        {"degrees": 3},
        [1, {"a": None}],
        7,
        {"text": 5},
        {"type": 1},
        [{"text": "a", "done": False}],
        {"type": "file", "name": "a", "size": 3},
        {"type": "resource", "resource": {"text": "a " * 999}},
    ],
)
def test_a_result_that_is_not_text_is_its_json(thinker, result):
    text = "\n".join(map(json.dumps, result if isinstance(result, list) else [result]))
    assert text in prompt_for(thinker, CHAT, [HI, {"role": "tool", "content": result}])


@pytest.mark.parametrize(
    ("escaped", "read"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\ud83d\ude00\ud83d\n", "\ufffd😀\ufffd\n"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
        (r"\\\ud83d", "\\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_is_a_replacement_character(thinker, escaped, read):
    body = '{"messages": [{"role": "tool", "content": "%s"}]}' % escaped  # noqa: UP031
    assert thinker.http.post(CHAT, content=body).status_code == 200
    assert f"\n{read}<|eos|>" in thinker.prompt()


@pytest.mark.parametrize(("task", "read"), [("Say fox", "Say fox"), ("gAAAAABo-x=", "[Left out")])
def test_codexs_task_for_another_agent(thinker, task, read):
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": task},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert f"user\nPayload:\n{read}" in prompt_for(thinker, RESPONSES, [item])


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "the fox"}]}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "the fox", "signature": "a"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "the fox"}]},
    ],
)
def test_a_thought_as_proxies_send_it_back(thinker, fields):
    earlier = {"role": "assistant", **fields}
    assert "<think>the fox</think><|eos|>" in prompt_for(thinker, CHAT, [HI, earlier, HI])


def test_a_summary_stands_for_what_came_before_it(thinker):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "the fox"}]}
    prompt = prompt_for(thinker, MESSAGES, [HI | {"content": "the dog"}, summary, HI])
    assert "the fox" in prompt and "the dog" not in prompt
