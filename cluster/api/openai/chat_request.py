"""What a chat completion takes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from moeray.cluster.api.fields import (
    ConversationRequest,
    Document,
    Effort,
    Fields,
    Many,
    Name,
    Positive,
    Text,
    Tools,
    text_of,
)
from moeray.cluster.api.openai.requests import Alternatives, ChoicesRequest
from moeray.cluster.api.order import Order
from moeray.cluster.api.spacing import replayed
from moeray.cluster.text import Call, Constraint, Conversation, Tool, ToolChoice, Turn

ANY_OBJECT = {"type": "object"}


def _refusals_as_text(content: Any) -> Any:
    def as_text(part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if is_refusal else part

    return list(map(as_text, content)) if isinstance(content, list) else content


Content = Annotated[Text, BeforeValidator(_refusals_as_text)]


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Document | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: str | Document = ""


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction

    def call(self) -> Call:
        return replayed(self.function.name, self.function.arguments, self.id)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"A {self.role} message needs content")
        return self

    def turn(self) -> Turn:
        return Turn(
            "system" if self.role == "developer" else self.role,
            text_of(self.content or ""),
            self.reasoning_content or self.reasoning,
            [call.call() for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class JsonSchema(Fields):
    document: Document = Field(default=ANY_OBJECT, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("The type json_schema needs the field json_schema")
        return self

    @property
    def constraint(self) -> Constraint | None:
        schema = self.json_schema or JsonSchema()
        return None if self.type == "text" else Constraint("json", schema.document)


class Reasoning(Fields):
    effort: Effort | None = None


class ChatRequest(ChoicesRequest, ConversationRequest):
    unsupported = {"functions": ([],), "modalities": (["text"],), "audio": ()}

    messages: Many[Message] = Field(min_length=1)
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _logprobs_agree(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def conversation(self) -> Conversation:
        if isinstance(self.tool_choice, str):
            choice = ToolChoice(self.tool_choice, (), self.parallel_tool_calls)
        else:
            choice = ToolChoice("required", [self.tool_choice.function.name], parallel=False)
        opens_reply = self.add_generation_prompt or self.continue_final_message
        return self._conversation(
            [message.turn() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            choice=choice,
            constraint=self.response_format.constraint,
            effort=self.reasoning_effort or self.reasoning.effort,
            variables={"add_generation_prompt": opens_reply} | self.chat_template_kwargs,
            continued=self.continue_final_message,
        )

    def orders(self) -> list[Order]:
        max_tokens = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return [self._order(self.conversation(), max_tokens, self.stop, logprobs, n=self.n)]
