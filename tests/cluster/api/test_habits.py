"""What particular agents send."""

import anthropic
import pytest

from tests.cluster.api.cards import qwen_call
from tests.cluster.api.clients import CITY, Chat, Messages, Responses

EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
HI = {"role": "user", "content": "hello"}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch"},
}
DOCS = {
    "type": "namespace",
    "name": "mcp__docs__",
    "description": "Documents",
    "tools": [{"type": "function", "name": "find", "parameters": CITY}],
}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def test_claude_codes_billing_line_never_reaches_the_prompt(thinker):
    line = "x-anthropic-billing-header: cc_version=2; cch={};".format
    for system in ("be", [text(line(1)), text("be", **EPHEMERAL)], f"{line(2)}\nbe"):
        Messages(thinker, tools=False).ask(system=system)
        assert thinker.prompt().startswith("<|bos|><|turn|>system\nbe<|eos|><|turn|>user\n")


def test_a_late_system_message_leaves_earlier_turns_in_place(thinker):
    thinker.engine.say("a</think>b")
    (client := Messages(thinker)).ask(system="be")
    client.history += [HI, {"role": "system", "content": [text("hurry", **EPHEMERAL)]}]
    client.ask(system="be")
    first, second = thinker.prompt(), thinker.prompt()
    assert second.startswith(f"{first}a</think>b<|eos|>") and "hurry" in second


def test_claude_codes_model_names_headers_and_hosted_tools_are_accepted(thinker):
    thinker.anthropic.beta.messages.create(
        model="claude-haiku-4-5",
        max_tokens=1,
        messages=[HI],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, Messages.tool | EPHEMERAL],
        thinking={"type": "adaptive"},
        metadata={"user_id": "a"},
        betas=["interleaved-thinking-2025-05-14"],
        extra_headers={"x-claude-code-session-id": "1"},
    )
    assert "weather" in (prompt := thinker.prompt()) and "web_search" not in prompt
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        Messages(thinker).ask(model="other")


def test_a_deferred_tool_is_described_where_it_is_found(thinker):
    search = {"name": "ToolSearch", "input_schema": CITY}
    thinker.engine.say(said := "a</think>" + qwen_call("ToolSearch", "{}"))
    [id] = (client := Messages(thinker)).ask(tools=[search]).ids
    client.answer({id: [{"type": "tool_reference", "tool_name": "weather"}] * 2})
    thinker.engine.say("a</think>" + qwen_call("weather", "{}"))
    assert client.ask(tools=[search, Messages.tool | {"defer_loading": True}]).calls
    first, second = thinker.prompt(), thinker.prompt()
    assert second.startswith(first + said) and second.count(Messages.tool["description"]) == 1


def test_count_tokens_agrees_with_usage_and_counts_past_the_context(thinker):
    count = thinker.anthropic.messages.count_tokens
    fields = {"model": thinker.name, "messages": [HI], "tools": [Messages.tool]}
    short = count(system="be", **fields).input_tokens
    assert short == Messages(thinker).ask(system="be").usage[0]
    assert count(system="be" + " fox" * 20_000, **fields).input_tokens == short + 20_000


def test_message_start_has_the_prompts_usage(thinker):
    create = thinker.anthropic.messages.create
    start, *_ = create(model=thinker.name, max_tokens=9, messages=[HI], stream=True)
    usage, prompt = start.message.usage, thinker.engine.requests.get().prompt
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(prompt) - 1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_sequence_is_named(thinker, stream):
    thinker.engine.say("the fox</think>the quick fox jumps")
    reply = Messages(thinker, stream).ask(stop_sequences=["dog", " fox"])
    assert (reply.thought, reply.text) == ("the fox", "the quick")
    assert (reply.raw.stop_reason, reply.raw.stop_sequence) == ("stop_sequence", " fox")


def test_a_final_assistant_message_is_continued(thinker):
    reply = Messages(thinker).ask(messages=[HI, {"role": "assistant", "content": "{"}])
    assert reply.text == "hello world" and thinker.prompt().endswith("<think></think>{")


@pytest.mark.parametrize("stream", [False, True])
def test_codexs_kinds_of_tool_go_out_and_come_back(thinker, stream):
    said = "a</think>" + qwen_call("mcp__docs__find", '{"city": "x"}')
    thinker.engine.say(said := said + qwen_call("apply_patch", '{"input": "*** é\\n"}'))
    client = Responses(thinker, stream)
    fields = {
        "tools": [{"type": "web_search"}, PATCH, DOCS],
        "instructions": "be",
        "reasoning": {"summary": "auto"},
        "store": False,
        "prompt_cache_key": "1",
    }
    _, found, patch = client.ask(**fields).raw.output
    assert (found.type, found.namespace, found.name) == ("function_call", "mcp__docs__", "find")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "*** é\n")
    first = thinker.prompt()
    assert "mcp__docs__find" in first and "begin_patch" in first and "web_search" not in first

    client.answer({found.call_id: [{"type": "input_text", "text": "one"}]})
    client.history += [{"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "2"}]
    client.ask(**fields)
    assert thinker.prompt().startswith(
        f"{first}{said}<|eos|><|turn|>tool\none<|eos|><|turn|>tool\n2"
    )


def test_a_thought_comes_back_as_encrypted_content_alone(thinker):
    thinker.engine.say("the fox</think>b")
    (client := Responses(thinker)).ask(include=["reasoning.encrypted_content"])
    del client.history[1]["content"]
    client.ask(input=[*client.history, HI])
    first, second = thinker.prompt(), thinker.prompt()
    assert second.startswith(f"{first}the fox</think>b<|eos|>")


def test_a_thought_comes_back_under_either_name(thinker):
    for name in ("reasoning", "reasoning_content"):
        earlier = {"role": "assistant", "content": None, name: "the fox"}
        reply = Chat(thinker).ask(messages=[HI, earlier, HI])
        assert "<think>the fox</think>" in thinker.prompt()
        assert getattr(reply.raw.choices[0].message, name) == "hello world"


def test_arguments_that_opencode_has_rewritten_get_their_spacing_back(thinker):
    thinker.engine.say(said := "a</think>" + qwen_call("weather", '{"city": "a:b, c", "n": 1}'))
    (client := Chat(thinker)).ask()
    client.history[1]["tool_calls"][0]["function"]["arguments"] = '{"city":"a:b, c","n":1}'
    client.ask()
    first, second = thinker.prompt(), thinker.prompt()
    assert second.startswith(first + said)


def test_openhands_cache_marks_and_stop_strings(thinker):
    thinker.engine.say("a</think>the </function> fox")
    messages = [{"role": "user", "content": [text("hello", **EPHEMERAL)], **EPHEMERAL}]
    fields = {"tools": [Chat.tool | EPHEMERAL], "stop": ["</function"], "prompt_cache_key": "1"}
    assert Chat(thinker).ask(messages=messages, **fields).text == "the "


@pytest.mark.parametrize("api", [Chat, Responses])
def test_an_earlier_refusal_is_text(thinker, api):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    client = api(thinker)
    client.history += [refused, HI]
    client.ask()
    assert "assistant\nI cannot.<|eos|>" in thinker.prompt()


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt(thinker, mode):
    allowed = [{"type": "function", "name": "weather"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
    Responses(thinker).ask(tools=[Responses.tool, PATCH], tool_choice=choice)
    request = thinker.engine.requests.get()
    assert "apply_patch" in thinker.tokenizer.decode(request.prompt)
    assert "weather" in (grammar := request.guidance.grammar) and "apply_patch" not in grammar


def test_a_reply_in_two_messages_is_one_turn_and_a_silent_failure_is_told(thinker):
    thought = {"type": "thinking", "thinking": "a"}
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    replies = [{"role": "assistant", "content": [block]} for block in (thought, call)]
    Messages(thinker).ask(messages=[HI, *replies, {"role": "user", "content": [result]}])
    said = f"<think>a</think>{qwen_call('weather', '{}')}<|eos|><|turn|>tool\nThe tool failed."
    assert said in thinker.prompt()


def test_a_failure_mid_stream_takes_each_apis_shape(thinker):
    thinker.engine.say("a", ends=False)
    thinker.engine.failure = "unavailable"
    with pytest.raises(anthropic.APIStatusError, match=r"It broke.*overloaded_error"):
        Messages(thinker, stream=True).ask()
    *_, last = thinker.client.responses.create(model=thinker.name, input="a", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")
