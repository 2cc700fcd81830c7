"""Responses' kinds of tool, as the plain functions that a chat template knows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from moeray.cluster.api.fields import Fields, Json, Name, Tools
from moeray.cluster.api.openai.chat_request import Function
from moeray.cluster.text import Call, Tool

INPUT = "input"  # the one parameter of a custom tool
OWN_KINDS = ("function", "custom", "namespace")


class FunctionTool(Function):
    type: Literal["function"]


class Grammar(Fields):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class CustomTool(Fields):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Grammar | None = None

    def tool(self) -> Tool:
        text: Json = {"type": "string"}
        if (form := self.format) and form.definition:
            text["description"] = f"Text in this {form.syntax} grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return Tool(self.name, self.description, schema)


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Tools[Annotated[FunctionTool | CustomTool, Discriminator("type")]]


class HostedTool(Fields):
    # Such as web_search. OpenAI's servers run these, so the model is not told of them.
    type: str = Field(json_schema_extra={"not": {"enum": [*OWN_KINDS]}})


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in OWN_KINDS else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    definition: FunctionTool | CustomTool
    namespace: str | None

    def tool(self) -> Tool:
        return replace(self.definition.tool(), name=full_name(self.definition.name, self.namespace))


def offered(tools: Iterable[AnyTool], namespace: str | None = None) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from offered(tool.tools, tool.name)
        elif not isinstance(tool, HostedTool):
            yield Offered(tool, namespace)


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_input(call: Call) -> str:
    """A model that misnames the parameter still gets its text to the tool."""
    values = json.loads(call.arguments)
    text = values.get(INPUT, next(iter(values.values()), ""))
    return text if isinstance(text, str) else call.arguments
