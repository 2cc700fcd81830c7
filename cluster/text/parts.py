"""What a reply is made of, and the tools that it may call."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Answer:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str  # a JSON object
    id: str = ""


Part = Thought | Answer | Call


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Mapping[str, Any] | None  # a JSON schema
    strict: bool = False  # refuse a schema that a grammar cannot enforce in full
    deferred: bool = False  # only the turns describe it, so the cached list of tools stays put

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or ""}
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": function | {"parameters": parameters}}

    def described(self) -> str:
        """For a turn's text."""
        return json.dumps(self.for_template(), ensure_ascii=False)
