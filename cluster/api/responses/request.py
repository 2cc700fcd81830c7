"""What Responses takes."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, field_validator

from moeray.cluster.api.order import Order
from moeray.cluster.api.requests.shared import ConversationRequest
from moeray.cluster.api.responses.history import History
from moeray.cluster.api.responses.items import Item, MessageItem, Reference, TextOptions
from moeray.cluster.api.responses.tools import OWN_KINDS, AnyTool
from moeray.cluster.fields import Document, Fields, Many, Switch, Tools
from moeray.cluster.text import Conversation, ToolChoice, Turn

LOGPROBS = "message.output_text.logprobs"


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Reference]


class CacheOptions(Fields):
    prewarm: Switch = False


class ResponsesRequest(ConversationRequest):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Tools[AnyTool] = []
    tool_choice: Literal["auto", "none", "required"] | AllowedTools | Reference = Field(
        default="auto", union_mode="left_to_right"
    )
    parallel_tool_calls: Switch = True
    text: TextOptions = TextOptions()
    include: Many[str] = []
    metadata: Document = {}
    prompt_cache_options: CacheOptions = CacheOptions()

    @field_validator("include")
    @classmethod
    def _can_be_included(cls, names: list[str]) -> list[str]:
        if LOGPROBS in names:
            raise ValueError(f"{LOGPROBS} is not supported. Use a chat completion")
        return names

    @cached_property
    def history(self) -> History:
        given = self.input
        return History(
            [MessageItem(content=given)] if isinstance(given, str) else given, self.tools
        )

    def conversation(self) -> Conversation:
        history, form, effort = self.history, self.text.format, None
        for update in history.updates:
            form, effort = update.text.format or form, update.reasoning.effort or effort
        system = [Turn("system", self.instructions)] if self.instructions else []
        return self._conversation(
            system + history.turns,
            form,
            effort,
            {"verbosity": self.text.verbosity} if self.text.verbosity else {},
            tools=history.tools(),
            choice=self._choice(),
        )

    def orders(self) -> list[Order]:
        order = self._chat_order()
        return [replace(order, max_tokens=0) if self.prompt_cache_options.prewarm else order]

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, (), parallel)
        if isinstance(choice, Reference):
            return ToolChoice("required", [choice.full_name], parallel=False)
        offered = self.history.offered
        spaces = {entry.name for entry in choice.tools if entry.type == "namespace"}
        names = [name for name, entry in offered.items() if entry.namespace in spaces]
        names += [  # a hosted tool is not among those offered, and no fault
            entry.full_name
            for entry in choice.tools
            if entry.type != "namespace" and (entry.type in OWN_KINDS or entry.type in offered)
        ]
        return ToolChoice(choice.mode if names else "none", names, parallel)
