"""What Messages takes."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from moeray.cluster.api.anthropic.blocks import Blocks, ToolDefinition, ToolResult
from moeray.cluster.api.anthropic.history import History
from moeray.cluster.api.requests.constraints import Format
from moeray.cluster.api.requests.content import Content, Part, require_readable
from moeray.cluster.api.requests.shared import ConversationRequest, Effort
from moeray.cluster.fields import Fields, Many, Switch, Tools
from moeray.cluster.text import Conversation, ToolChoice, Turn
from moeray.cluster.text.conversation import merged
from moeray.cluster.text.rendering.turn_order import BILLING_LINE


class OutputConfig(Fields):
    effort: Effort = None
    format: Format | None = None


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("A user message needs content")
        return self


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: Switch = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> "Choice":
        if self.type == "tool" and not self.name:
            raise ValueError("The type tool needs a name")
        return self

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name or ""], parallel=False)
        mode: Any = "required" if self.type == "any" else self.type
        return ToolChoice(mode, (), parallel and not self.disable_parallel_tool_use)


class MessagesRequest(ConversationRequest):
    messages: Many[Message] = Field(min_length=1)
    system: Content = ""
    tools: Tools[ToolDefinition] = []
    tool_choice: Choice = Choice(type="auto")
    output_config: OutputConfig = OutputConfig()
    parallel_tool_calls: Switch = True
    output_format: Format | None = None  # the older place of `output_config.format`

    @field_validator("model")
    @classmethod
    def _stands_in_for_claude(cls, model: str) -> str | None:
        """Claude Code asks for several of Anthropic's models, whichever it was told to use."""
        return None if model.startswith("claude-") else model

    def conversation(self) -> Conversation:
        asked = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        self._require_readable(asked)
        history, effort = History(self.tools), self.output_config.effort
        for at, message in enumerate(self.messages):
            effort = message.output_config.effort or effort
            is_cleared = message.clear_at == "next_user_message" and at < asked
            if not is_cleared and (message.content or message.role != "system"):
                history.add(message.role, message.content)
        given = self.system
        texts = [given] if isinstance(given, str) else [part.shown() or "" for part in given]
        system = "\n".join(filter(None, (BILLING_LINE.sub("", text) for text in texts)))
        turns = [Turn("system", system)] * bool(system) + merged(history.turns)
        return self._conversation(
            turns,
            self.output_config.format or self.output_format,
            effort,
            tools=list(history.tools.values()),
            choice=self.tool_choice.choice(self.parallel_tool_calls),
            continued=bool(turns) and turns[-1].role == "assistant" and not turns[-1].calls,
        )

    def _require_readable(self, at: int) -> None:
        """Beside a result, a picture or a file is the tool's."""
        blocks = self.messages[at].content
        if not (isinstance(blocks, str) or any(isinstance(b, ToolResult) for b in blocks)):
            parts = [block if isinstance(block, Part) else Part(text="") for block in blocks]
            require_readable(parts, f"messages.{at}.content")
