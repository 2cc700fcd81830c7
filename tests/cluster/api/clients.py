"""A conversation through each API's official client, which sends replies back as it holds them."""

import json
from dataclasses import dataclass, field

from openai.lib.streaming.chat import ChatCompletionStreamState

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Get the current weather in a city."}


@dataclass
class Reply:
    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    cut_short: bool = False
    ids: list = field(default_factory=list, compare=False)
    usage: tuple = field(default=(), compare=False)  # prompt, cached, output, thought
    raw: object = field(default=None, compare=False)


def checked(model):
    """The clients do not validate what they receive."""
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("Parsed"))
    kind.model_validate(model.to_dict(warnings=False))
    return model


class Client:
    def __init__(self, server, stream=False, tools=True, question="hello"):
        self.server, self.stream = server, stream
        self.history = [{"role": "user", "content": question}]
        self.fields = {"model": server.name} | ({"tools": [self.tool]} if tools else {})


class Chat(Client):
    path = "/v1/chat/completions"
    tool = {"type": "function", "function": WEATHER | {"parameters": CITY}}  # noqa: RUF012

    def ask(self, limit=500, **fields):
        api = self.server.client.chat.completions
        fields = self.fields | {"messages": self.history, "max_tokens": limit} | fields
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in api.create(stream=True, stream_options={"include_usage": True}, **fields):
                state.handle_chunk(checked(chunk))
            raw = state.current_completion_snapshot
        else:
            raw = checked(api.create(**fields))
        [choice], usage = raw.choices, raw.usage
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message.to_dict())
        assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason == "length",
            [call.id for call in calls],
            (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
                usage.completion_tokens_details.reasoning_tokens,
            ),
            raw,
        )

    def answer(self, results):
        for id, text in results.items():
            self.history.append({"role": "tool", "tool_call_id": id, "content": text})


class Responses(Client):
    path = "/v1/responses"
    tool = {"type": "function", "parameters": CITY} | WEATHER

    def ask(self, limit=500, **fields):
        api = self.server.client.responses
        fields = self.fields | {"input": self.history, "max_output_tokens": limit} | fields
        raw = self._streamed(api, fields) if self.stream else api.create(**fields)
        usage, items = checked(raw).usage, raw.output
        self.history += [item.to_dict(warnings=False) for item in items]
        calls = [item for item in items if item.type == "function_call"]
        return Reply(
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
            raw.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            raw.status == "incomplete" and raw.incomplete_details.reason == "max_output_tokens",
            [call.call_id for call in calls],
            (
                usage.input_tokens,
                usage.input_tokens_details.cached_tokens,
                usage.output_tokens,
                usage.output_tokens_details.reasoning_tokens,
            ),
            raw,
        )

    def _streamed(self, api, fields):
        events = list(map(checked, api.create(stream=True, **fields)))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        final = events[-1].response
        assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
        for item in final.output:
            own = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
            whole = item.content[0].text if hasattr(item, "content") else None
            whole = whole or getattr(item, "arguments", None) or item.input
            assert "".join(event.delta for event in own) == whole
        return final

    def answer(self, results):
        for id, text in results.items():
            self.history.append({"type": "function_call_output", "call_id": id, "output": text})


class Messages(Client):
    path = "/v1/messages"
    tool = WEATHER | {"input_schema": CITY}

    def ask(self, limit=500, **fields):
        api = self.server.anthropic.messages
        fields = self.fields | {"messages": self.history, "max_tokens": limit} | fields
        if self.stream:
            with api.stream(**fields) as stream:
                raw = stream.get_final_message()
        else:
            raw = checked(api.create(**fields))
        blocks, usage = raw.content, raw.usage
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in blocks if block.type == "tool_use"]
        assert raw.stop_reason == "max_tokens" or (raw.stop_reason == "tool_use") == bool(calls)
        return Reply(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(call.name, call.input) for call in calls],
            raw.stop_reason == "max_tokens",
            [call.id for call in calls],
            (
                usage.input_tokens
                + usage.cache_read_input_tokens
                + usage.cache_creation_input_tokens,
                usage.cache_read_input_tokens,
                usage.output_tokens,
                usage.output_tokens_details.thinking_tokens,
            ),
            raw,
        )

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": text}
            for id, text in results.items()
        ]
        self.history.append({"role": "user", "content": blocks})


CLIENTS = (Chat, Responses, Messages)
