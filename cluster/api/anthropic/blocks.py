"""Messages' blocks and tools."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag, model_validator

from moeray.cluster.api.requests.client_tools import tool_of_type
from moeray.cluster.api.requests.content import Content, Part, as_parts
from moeray.cluster.api.requests.spacing import replayed
from moeray.cluster.fields import Document, Fields, Many, Name, Switch
from moeray.cluster.text import Call, Tool
from moeray.cluster.text.arguments import dumps


class ToolDefinition(Fields):
    type: str = "custom"
    name: Name | None = None
    description: str | None = None
    input_schema: Document | None = None
    input_examples: Many[Document] = []
    strict: Switch = False
    defer_loading: Switch = False

    @model_validator(mode="before")
    @classmethod
    def _openais_too(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and fields.get("type") == "function"):
            return fields
        own = inner if isinstance(inner := fields.get("function"), dict) else fields
        return {"input_schema": own.get("parameters")} | own | {"type": "custom"}

    def tool(self) -> Tool | None:
        if self.name is None or (self.type != "custom" and self.input_schema is None):
            return tool_of_type(self.type, self.name)
        examples = [f"Example: {dumps(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description or None, self.input_schema, self.strict)


class ToolUse(Fields):
    type: str  # or that of a tool which Anthropic's servers ran, earlier in the conversation
    id: str = ""
    name: str = ""
    input: Document | str | Many[Any] = {}

    def call(self) -> Call:
        return replayed(self.name, {} if isinstance(self.input, list) else self.input, self.id)


class ToolResult(Fields):
    type: str
    tool_use_id: str | None = None
    content: Content = ""
    is_error: Switch = False


class ChangedTool(Fields):
    name: str = ""
    definition: ToolDefinition | None = None


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


def _kind(block: Any) -> str:
    kind = str(block.get("type") if isinstance(block, dict) else getattr(block, "type", ""))
    if kind in ("tool_addition", "tool_removal"):
        return "changed"
    if kind.endswith("tool_use"):
        return "called"
    return "answered" if kind.endswith("tool_result") else "said"


Block = Annotated[
    Annotated[Part, Tag("said")]
    | Annotated[ToolUse, Tag("called")]
    | Annotated[ToolResult, Tag("answered")]
    | Annotated[ToolChange, Tag("changed")],
    Discriminator(_kind),
]
Blocks = Annotated[str | Many[Block], BeforeValidator(as_parts)]
