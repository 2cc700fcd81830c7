"""Responses' kinds of tool, as the plain functions that a chat template knows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from moeray.cluster.api.openai.tools import Custom, Function
from moeray.cluster.api.requests.client_tools import tool_of_type
from moeray.cluster.fields import Document, Fields, Json, Name, OpenFields, Switch, Tools
from moeray.cluster.text import Tool
from moeray.cluster.text.arguments import dumps

OWN_KINDS = ("function", "custom", "namespace")
SEARCH = "tool_search"
# For a tool that is named by its type: where its call has the arguments, and what they always hold.
CALL_FIELDS: dict[str, tuple[str, Json]] = {
    "shell": ("action", {}),
    "local_shell": ("action", {"type": "exec", "env": {}}),
    "apply_patch": ("operation", {}),
    SEARCH: ("arguments", {}),
}


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: Switch = False


class CustomTool(Custom):
    type: Literal["custom"]
    defer_loading: Switch = False


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool, Discriminator("type")]]


class TypedTool(OpenFields):
    type: str = Field(json_schema_extra={"not": {"enum": [*OWN_KINDS]}})
    description: str | None = None
    parameters: Document | None = None

    @property
    def defer_loading(self) -> bool:
        return False

    def tool(self) -> Tool | None:
        match self.type, self.others:
            case "tool_search", {"execution": "client"}:
                return Tool(SEARCH, self.description, self.parameters)
            case "shell", {"environment": {"type": str(place)}} if place != "local":
                return tool_of_type(f"shell in {place}")
            case "shell", {"environment": {"skills": [_, *_] as skills}}:
                shell = tool_of_type(self.type)
                return shell and _told(shell, f"Skills, whose files it can read: {dumps(skills)}")
        return tool_of_type(self.type)


def _told(tool: Tool, more: str) -> Tool:
    return replace(tool, description="\n\n".join(filter(None, [tool.description, more])))


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in OWN_KINDS else "typed"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[TypedTool, Tag("typed")],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class Offered:
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    kind: str
    name: str
    namespace: str | None
    deferred: bool  # until a search finds it


def offered(tools: Iterable[AnyTool], namespace: str | None = None) -> Iterator[Offered]:
    for entry in tools:
        if isinstance(entry, Namespace):
            for at, inner in enumerate(offered(entry.tools, entry.name)):
                yield inner if at else replace(inner, tool=_told(inner.tool, entry.description))
        elif tool := entry.tool():
            known = replace(tool, name=full_name(tool.name, namespace))
            yield Offered(known, entry.type, tool.name, namespace, entry.defer_loading)


def full_name(name: str, namespace: str | None) -> str:
    is_plain = not namespace or namespace == "functions"  # where plain functions are
    return name if is_plain else f"{str(namespace).rstrip('_')}__{name}"
