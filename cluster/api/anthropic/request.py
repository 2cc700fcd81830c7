"""What Messages takes."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from moeray.cluster.api.fields import (
    ConversationRequest,
    Document,
    Effort,
    Fields,
    Many,
    Name,
    Stops,
    Text,
    Tools,
    text_of,
)
from moeray.cluster.api.order import DeferredTool, Order
from moeray.cluster.api.spacing import replayed
from moeray.cluster.text import Call, Constraint, Conversation, Tool, ToolChoice, Turn
from moeray.cluster.text.conversation import merged

# Claude Code begins `system` with a line that differs every time, which would defeat the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Document

    def call(self) -> Call:
        return replayed(self.name, self.input, self.id)


class ToolReference(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    def describe(self, unseen: dict[str, Tool]) -> str:
        tool = unseen.pop(self.tool_name, None)  # after the first time, its name will do
        return json.dumps(tool.for_template(), ensure_ascii=False) if tool else self.tool_name


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[TextBlock | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False

    def turn(self, unseen: dict[str, Tool]) -> Turn:
        if not isinstance(text := self.content, str):
            text = "\n".join(
                b.text if isinstance(b, TextBlock) else b.describe(unseen) for b in text
            )
        if self.is_error and not text.strip():  # templates have no such flag
            text = "The tool failed."
        return Turn("tool", text, call_id=self.tool_use_id)


class HostedBlock(Fields):
    # Left by Anthropic's own servers, earlier in a conversation. No other model can read one.
    type: Literal[
        "redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result"
    ]


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUse | ToolResult | HostedBlock, Field(discriminator="type")
]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def turns(self, unseen: dict[str, Tool]) -> Iterator[Turn]:
        if isinstance(self.content, str):
            yield Turn(self.role, self.content)
            return
        results = [block for block in self.content if isinstance(block, ToolResult)]
        yield from (result.turn(unseen) for result in results)
        text = text_of(block for block in self.content if isinstance(block, TextBlock))
        thoughts = [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]
        calls = [block.call() for block in self.content if isinstance(block, ToolUse)]
        if text or not results:
            yield Turn(self.role, text, "\n".join(thoughts) or None, calls)


class ToolDefinition(Fields):
    name: Name | None = None
    description: str | None = None
    input_schema: Document | None = None  # a hosted tool has none, and is left out
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool | None:
        if self.name is None or self.input_schema is None:
            return None
        kind = DeferredTool if self.defer_loading else Tool
        return kind(self.name, self.description, self.input_schema, self.strict)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> "Choice":
        if self.type == "tool" and not self.name:
            raise ValueError("The type tool needs a name")
        return self

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name or ""], parallel=False)
        mode: Any = "required" if self.type == "any" else self.type
        return ToolChoice(mode, (), not self.disable_parallel_tool_use)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    document: Document = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ConversationRequest):
    messages: Many[Message] = Field(min_length=1)
    system: Text = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops = []
    tools: Tools[ToolDefinition] = []
    tool_choice: Choice = Choice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    @field_validator("model")
    @classmethod
    def _stands_in_for_claude(cls, model: str) -> str | None:
        """Claude Code asks for several of Anthropic's models, whichever it was told to use."""
        return None if model.startswith("claude-") else model

    def conversation(self) -> Conversation:
        blocks = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        system = "\n".join(filter(None, (BILLING_LINE.sub("", block) for block in blocks)))
        tools = [tool for definition in self.tools if (tool := definition.tool())]
        unseen: dict[str, Tool] = {t.name: t for t in tools if isinstance(t, DeferredTool)}
        turns = [Turn("system", system)] if system else []
        turns += merged(turn for message in self.messages for turn in message.turns(unseen))
        form = self.output_config.format or self.output_format
        return self._conversation(
            turns,
            tools=tools,
            choice=self.tool_choice.choice(),
            constraint=Constraint("json", form.document) if form else None,
            effort=self.output_config.effort,
            continued=turns[-1].role == "assistant" and not turns[-1].calls,
        )

    def orders(self) -> list[Order]:
        return [self._order(self.conversation(), self.max_tokens, self.stop_sequences)]
