"""Tools that are no plain functions reach the model, and their calls reach the client."""

import json

import pytest

from tests.cluster.api.cards import qwen_call
from tests.cluster.api.clients import CITY, Chat, Messages, Responses, checked
from tests.cluster.api.test_content import HI, prompt_for

SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
CUSTOM = {
    "type": "custom",
    "custom": {
        "name": "patch",
        "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "fox+"}},
    },
}


def output_of(server, tools, history, stream=False):
    create = server.client.responses.create
    reply = create(model=server.name, input=history, tools=tools, stream=stream)
    return checked([*map(checked, reply)][-1].response if stream else reply).output


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "arguments", "result", "read"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls"]},
            {"output": [{"stdout": "a", "stderr": "b", "outcome": {"exit_code": 2}}]},
            "a\nb\n[Exit code 2]",
        ),
        ({"type": "local_shell"}, {"command": ["ls"]}, {"output": "a"}, "a"),
        (
            {"type": "apply_patch"},
            {"type": "delete_file", "path": "a"},
            {"status": "failed"},
            "[The tool failed.]",
        ),
    ],
    ids=["shell", "local_shell", "apply_patch"],
)
def test_a_typed_tool_of_responses(thinker, stream, tool, arguments, result, read):
    kind = tool["type"]
    thinker.engine.say(said := "a</think>" + qwen_call(kind, json.dumps(arguments)))
    thought, call = output_of(thinker, [tool], [HI], stream)
    assert call.type == f"{kind}_call"
    answer = {"type": f"{kind}_call_output", "call_id": call.call_id, **result}
    output_of(thinker, [tool], [HI, thought.to_dict(), call.model_dump(), answer])
    first, second = thinker.prompt(), thinker.prompt()
    assert f'"name": "{kind}"' in first
    assert second.startswith(f"{first}{said}<|eos|><|turn|>tool\n{read}<|eos|>")


def test_a_shell_in_openais_container_is_hosted(thinker):
    output_of(thinker, [{"type": "shell", "environment": {"type": "container_auto"}}], [HI])
    assert "shell" not in thinker.prompt()


@pytest.mark.parametrize(
    ("kind", "name", "key"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "old_path"),
        ("custom", "now", "properties"),
    ],
)
def test_a_typed_tool_of_messages(thinker, kind, name, key):
    thinker.engine.say("a</think>" + qwen_call(name, "{}"))
    assert Messages(thinker).ask(tools=[{"type": kind, "name": name}]).calls == [(name, {})]
    assert f'"name": "{name}"' in (prompt := thinker.prompt()) and key in prompt


def test_codexs_search_finds_a_deferred_tool_and_keeps_the_prefix(thinker):
    tools = [SEARCH, Responses.tool | {"defer_loading": True}]
    thinker.engine.say(said := "a</think>" + qwen_call("tool_search", '{"city": "a"}'))
    history = [HI, *(item.to_dict() for item in output_of(thinker, tools, [HI]))]
    assert (history[-1]["execution"], history[-1]["arguments"]) == ("client", {"city": "a"})
    found = {"type": "tool_search_output", "call_id": history[-1]["call_id"], "tools": tools[1:]}
    output_of(thinker, tools, [*history, found])
    first, second = thinker.prompt(), thinker.prompt()
    assert "weather" not in first and second.startswith(first + said) and "weather" in second


@pytest.mark.parametrize(
    ("api", "search"),
    [(Responses, {"type": "tool_search"}), (Messages, {"type": "tool_search_tool_regex"})],
)
def test_a_deferred_tool_that_only_a_hosted_search_could_find_is_listed(thinker, api, search):
    api(thinker).ask(tools=[search, api.tool | {"defer_loading": True}])
    assert "weather" in thinker.prompt()


@pytest.mark.parametrize(
    "added",
    [
        {"type": "additional_tools", "role": "developer", "tools": [Responses.tool]},
        {"type": "configuration_update", "tools": {"add": [{"definition": Responses.tool}]}},
    ],
    ids=lambda item: item["type"],
)
def test_tools_in_the_input_are_listed_at_first_and_described_in_place_later(thinker, added):
    path, reply = Responses.path, {"role": "assistant", "content": "b"}
    assert prompt_for(thinker, path, [added, HI]) == prompt_for(
        thinker, path, [HI], tools=[Responses.tool]
    )
    before = prompt_for(thinker, path, [HI]).removesuffix("<think>")
    later = prompt_for(thinker, path, [HI, reply, added, HI])
    assert later.startswith(before) and "weather" in later
    thinker.engine.say("a</think>" + qwen_call("weather", "{}"))
    assert output_of(thinker, [], [HI, reply, added, HI])[-1].name == "weather"


def test_a_custom_tool_in_a_chat(thinker):
    thinker.engine.say(said := "a</think>" + qwen_call("patch", '{"input": "foxx"}'))
    fields = {"model": thinker.name, "tools": [CUSTOM]}
    create = thinker.client.chat.completions.create
    message = checked(create(messages=[HI], **fields)).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", "foxx")
    create(messages=[HI, message, {"role": "tool", "tool_call_id": call.id}], **fields)
    first, second = thinker.prompt(), thinker.prompt()
    assert "fox+" in first and second.startswith(first + said)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "custom": {"name": "patch"}},
        {"type": "function", "name": "patch"},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CUSTOM]}},
    ],
    ids=lambda choice: choice["type"],
)
def test_a_chats_choice_narrows_the_grammar(thinker, choice):
    Chat(thinker).ask(tools=[Chat.tool, CUSTOM], tool_choice=choice)
    assert "patch" in (grammar := thinker.engine.requests.get().guidance.grammar)
    assert "weather" not in grammar
