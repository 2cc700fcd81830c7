"""What a chat completion takes."""

from typing import Any, Literal

from pydantic import Field, model_validator

from moeray.cluster.api.openai.requests import Alternatives, ChoicesRequest
from moeray.cluster.api.openai.tools import INPUT, Custom, Function
from moeray.cluster.api.order import Order
from moeray.cluster.api.requests.client_tools import tool_of_type
from moeray.cluster.api.requests.content import (
    Content,
    Part,
    asks,
    require_readable,
    shown,
    text_of,
    thought_of,
)
from moeray.cluster.api.requests.shared import ConversationRequest
from moeray.cluster.api.requests.spacing import replayed
from moeray.cluster.fields import Document, Fields, Many, Switch, Tools
from moeray.cluster.text import Call, Conversation, Tool, ToolChoice, Turn

ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}


class ChatTool(Fields):
    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, fields: Any) -> Any:
        """Some clients write it flat, as the other APIs do."""
        if not (isinstance(fields, dict) and "name" in fields):
            return fields
        kind = "function" if "input_schema" in fields else fields.get("type") or "function"
        return {kind: fields} | fields if kind in ("function", "custom") else fields

    @model_validator(mode="after")
    def _is_defined(self) -> "ChatTool":
        if self.type in ("function", "custom") and not (self.function or self.custom):
            raise ValueError(f"A tool of type {self.type} needs the field {self.type}")
        return self

    def tool(self) -> Tool | None:
        definition = self.function or self.custom
        return definition.tool() if definition else tool_of_type(self.type, self.name)


class Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[ChatTool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Called(Fields):
    name: str = ""
    arguments: str | Document = ""
    input: str | None = None

    def call(self, id: str = "") -> Call:
        return replayed(
            self.name, self.arguments if self.input is None else {INPUT: self.input}, id
        )


class ToolCall(Fields):
    id: str = ""
    function: Called

    @model_validator(mode="before")
    @classmethod
    def _custom_too(cls, fields: Any) -> Any:
        is_custom = isinstance(fields, dict) and fields.get("custom")
        return fields | {"function": fields["custom"]} if is_custom else fields


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking_blocks: Content = ""  # LiteLLM's
    reasoning_details: Any = None  # OpenRouter's
    tool_calls: Many[ToolCall] = []
    function_call: Called | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ValueError(f"A {self.role} message needs content")
        return self

    def turns(self) -> list[Turn]:
        """Some editors send Anthropic's blocks here."""
        parts = [] if isinstance(self.content, str | None) else self.content
        results = [
            Turn("tool", shown(part.others.get("content")), call_id=str(part.others["tool_use_id"]))
            for part in parts
            if part.type == "tool_result" and "tool_use_id" in part.others
        ]
        if results and len(results) == len(parts):
            return results
        rest = [part for part in parts if part.type not in ("tool_use", "tool_result")]
        uses = [part.others for part in parts if part.type == "tool_use"]
        calls = [replayed(str(u.get("name")), u.get("input") or {}, str(u.get("id"))) for u in uses]
        return [*results, self._turn(rest if results or uses else self.content or "", calls)]

    def _turn(self, content: str | list[Part], calls: list[Call]) -> Turn:
        thought = self.reasoning_content or self.reasoning or thought_of(content)
        thought = thought or thought_of(self.thinking_blocks) or shown(self.reasoning_details)
        calls += [call.function.call(call.id) for call in self.tool_calls]
        return Turn(
            ROLES.get(self.role, self.role),
            text_of(content) or self.refusal,
            thought or None,
            calls or ([self.function_call.call()] if self.function_call else []),
            self.tool_call_id,
            self.name,
        )


class ChatRequest(ChoicesRequest, ConversationRequest):
    messages: Many[Message] = Field(min_length=1)
    logprobs: Switch = False
    top_logprobs: Alternatives = 0
    tools: Tools[ChatTool] = []
    tool_choice: Literal["auto", "none", "required", "any"] | AllowedTools | ChatTool = Field(
        default="auto", union_mode="left_to_right"
    )
    parallel_tool_calls: Switch = True
    add_generation_prompt: Switch = True
    continue_final_message: Switch = False

    @model_validator(mode="after")
    def _logprobs_agree(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def conversation(self) -> Conversation:
        turns: list[Turn] = []
        question = None
        for at, message in enumerate(self.messages):
            turns += message.turns()
            if turns[-1].role in ("user", "tool"):
                question = (
                    (message.content or "", f"messages.{at}.content") if asks(turns) else None
                )
        if question:
            require_readable(*question)
        opens_reply = self.add_generation_prompt or self.continue_final_message
        return self._conversation(
            turns,
            tools=[tool for entry in self.tools if (tool := entry.tool())],
            choice=self._choice(),
            variables={"add_generation_prompt": opens_reply},
            continued=self.continue_final_message,
        )

    def orders(self) -> list[Order]:
        return [self._chat_order(logprobs=self.top_logprobs if self.logprobs else None, n=self.n)]

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice("required" if choice == "any" else choice, (), parallel)
        if isinstance(choice, ChatTool):
            named = choice.tool()
            return ToolChoice("required", [named.name if named else choice.type], parallel=False)
        names = [tool.name for entry in choice.allowed_tools.tools if (tool := entry.tool())]
        return ToolChoice(choice.allowed_tools.mode if names else "none", names, parallel)
