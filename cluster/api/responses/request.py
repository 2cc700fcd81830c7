"""What Responses takes."""

from typing import Annotated, Literal

from pydantic import Field

from moeray.cluster.api.fields import ConversationRequest, Document, Fields, Many, Positive, Tools
from moeray.cluster.api.openai.chat_request import JsonSchema, Reasoning
from moeray.cluster.api.order import Order
from moeray.cluster.api.responses.items import Item
from moeray.cluster.api.responses.tools import AnyTool, HostedTool, full_name, offered
from moeray.cluster.text import Constraint, Conversation, ToolChoice, Turn
from moeray.cluster.text.conversation import merged


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", [full_name(self.name, self.namespace)], parallel=False)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Annotated[NamedTool | HostedTool, Field(union_mode="left_to_right")]]

    def choice(self, parallel: bool) -> ToolChoice:
        names = [full_name(t.name, t.namespace) for t in self.tools if isinstance(t, NamedTool)]
        return ToolChoice(self.mode if names else "none", names, parallel)


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text")


class ResponsesRequest(ConversationRequest):
    unsupported = {
        "previous_response_id": ("",),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "top_logprobs": (0,),
    }

    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Tools[AnyTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Many[str] = []
    metadata: Document = {}

    def conversation(self) -> Conversation:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            turns.append(Turn("user", self.input))
        else:
            turns += merged(item.turn() for item in self.input)
        if isinstance(named := self.tool_choice, str):
            choice = ToolChoice(named, (), self.parallel_tool_calls)
        else:
            choice = named.choice(self.parallel_tool_calls)
        form = self.text.format
        return self._conversation(
            turns,
            tools=[entry.tool() for entry in offered(self.tools)],
            choice=choice,
            constraint=None if form.type == "text" else Constraint("json", form.document),
            effort=self.reasoning.effort,
        )

    def orders(self) -> list[Order]:
        return [self._order(self.conversation(), self.max_output_tokens)]
