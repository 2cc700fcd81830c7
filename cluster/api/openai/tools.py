"""OpenAI's two kinds of tool, as the plain functions that a chat template knows."""

import json
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from moeray.cluster.fields import Document, Fields, Json, Name, Switch
from moeray.cluster.text import Call, Tool

INPUT = "input"  # the one parameter of a custom tool


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Document | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: Switch = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class Grammar(Fields):
    type: str = "text"
    syntax: str = ""
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, fields: Any) -> Any:
        """Chat completions have it one level down."""
        inner = fields.get("grammar") if isinstance(fields, dict) else None
        return fields | inner if isinstance(inner, dict) else fields


class Custom(Fields):
    name: Name
    description: str | None = None
    format: Grammar | None = None

    def tool(self) -> Tool:
        text: Json = {"type": "string"}
        if (form := self.format) and form.definition:
            text["description"] = f"Text in this {form.syntax} grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return Tool(self.name, self.description, schema)


def custom_input(call: Call) -> str:
    """A model that misnames the parameter still gets its text to the tool."""
    values = json.loads(call.arguments)
    text = values.get(INPUT) if len(values) > 1 else next(iter(values.values()), "")
    return text if isinstance(text, str) else call.arguments
